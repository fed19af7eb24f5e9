"""The part of its dataset that a run keeps, so that export needs nothing else."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import STEP_ARRAYS, Dataset
from uwcql.trainer.data.glitches import rows_without_glitches
from uwcql.trainer.data.windows import Windows
from uwcql.trainer.networks.scales import Scales

MAX_ROWS, MAX_VALUES = 150_000, 20_000_000
# The share of a dynamics model's rows that are the policy's own steps, where there are any. The dataset shows the
# dynamics widely, and those steps show them where the policy goes.
OWN_SHARE = 1 / 3
_FITTED = ("observations", "actions", "next_observations")
_HELD_OUT = (*STEP_ARRAYS, "episode_lengths", "episode_returns")
_HOLES = "held_out.before_holes"


@dataclass(frozen=True)
class KeptData:
    """Shuffled transitions to fit novelty and the dynamics on, and other episodes to calibrate on."""

    observations: Tensor
    actions: Tensor
    next_observations: Tensor
    pasts: Tensor  # of the observations. Some are cut short, as they are after taking over a plant
    held_out: Dataset

    @classmethod
    def of(cls, dataset: Dataset, held_out: Flags, card: ModelCard) -> Self:
        row_size = 2 * card.observation_size + card.action_size + MemoryLayout(card).past_size
        rng = np.random.default_rng(card.training.seed)
        rows = rng.permutation(np.flatnonzero(~held_out))[: min(MAX_ROWS, MAX_VALUES // row_size)]
        # A glitch in the log must not make the same glitch look familiar in service.
        if (clean := rows_without_glitches(dataset.observations[rows], dataset.next_observations[rows])).any():
            rows = rows[clean]
        observations, actions, next_observations = (torch.from_numpy(getattr(dataset, name)[rows]) for name in _FITTED)
        pasts = torch.from_numpy(Windows(dataset, card.history).before(rows, takeovers=rng))
        return cls(
            observations, actions, next_observations, pasts, dataset.select(held_out if held_out.any() else ~held_out)
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        held_out: dict[str, Any] = {name: tensors[f"held_out.{name}"].numpy() for name in _HELD_OUT}
        observations, actions, next_observations = (tensors[name] for name in _FITTED)
        pasts = tensors.get("pasts", observations[:, :0])
        if pasts.numel():
            held_out["before_holes"] = tensors[_HOLES].numpy()
        return cls(observations, actions, next_observations, pasts, Dataset("held out", **held_out))

    def dynamics_rows(self, own: Dataset | None, scales: Scales) -> list[Tensor]:
        """The tensors that `fit_dynamics` takes: the dataset's rows, and the policy's own if there are any."""
        columns = [getattr(self, name) for name in (*_FITTED, "pasts")]
        if own:
            repeats = max(1, round(OWN_SHARE / (1 - OWN_SHARE) * len(self.actions) / len(own.actions)))
            pasts = Windows(own, scales.past.history if scales.past else 0).before(np.arange(len(own.actions)))
            columns = [
                torch.cat([column, *[torch.from_numpy(more)] * repeats])
                for column, more in zip(columns, (*(getattr(own, name) for name in _FITTED), pasts), strict=True)
            ]
        return [*columns[:3], *([scales.past_features(columns[0], columns[3])] if scales.past else [])]

    def tensors(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in _FITTED}
        tensors |= {f"held_out.{name}": torch.from_numpy(getattr(self.held_out, name)) for name in _HELD_OUT}
        if self.pasts.numel():
            tensors |= {"pasts": self.pasts, _HOLES: torch.from_numpy(self.held_out.before_holes)}
        return tensors
