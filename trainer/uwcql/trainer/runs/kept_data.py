"""The part of its dataset that a run keeps, so that export needs nothing else."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import STEP_ARRAYS, Dataset
from uwcql.trainer.data.glitches import rows_without_glitches

MAX_ROWS, MAX_VALUES = 150_000, 20_000_000
# The share of a dynamics model's rows that are the policy's own steps, where there are any. The dataset shows the
# dynamics widely, and those steps show them where the policy goes.
OWN_SHARE = 1 / 3
_FITTED = ("observations", "actions", "next_observations")
_HELD_OUT = (*STEP_ARRAYS, "episode_lengths", "episode_returns")


@dataclass(frozen=True)
class KeptData:
    """Shuffled transitions to fit novelty and the dynamics on, and other episodes to calibrate on."""

    observations: Tensor
    actions: Tensor
    next_observations: Tensor
    held_out: Dataset

    @classmethod
    def of(cls, dataset: Dataset, held_out: Flags, seed: int) -> Self:
        row_size = 2 * dataset.observations.shape[1] + dataset.actions.shape[1]
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(~held_out))[
            : min(MAX_ROWS, MAX_VALUES // row_size)
        ]
        # A glitch in the log must not make the same glitch look familiar in service.
        if (clean := rows_without_glitches(dataset.observations[rows], dataset.next_observations[rows])).any():
            rows = rows[clean]
        observations, actions, next_observations = (torch.from_numpy(getattr(dataset, name)[rows]) for name in _FITTED)
        return cls(observations, actions, next_observations, dataset.select(held_out if held_out.any() else ~held_out))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        held_out: dict[str, Any] = {name: tensors[f"held_out.{name}"].numpy() for name in _HELD_OUT}
        return cls(**{name: tensors[name] for name in _FITTED}, held_out=Dataset("held out", **held_out))

    def dynamics_rows(self, own: Dataset | None) -> tuple[Tensor, Tensor, Tensor]:
        """Observations, actions and next observations: the dataset's, and the policy's own if there are any."""
        columns = [getattr(self, name) for name in _FITTED]
        if own:
            repeats = max(1, round(OWN_SHARE / (1 - OWN_SHARE) * len(self.actions) / len(own.actions)))
            columns = [
                torch.cat([column, *[torch.from_numpy(getattr(own, name))] * repeats])
                for name, column in zip(_FITTED, columns, strict=True)
            ]
        return columns[0], columns[1], columns[2]

    def tensors(self) -> dict[str, Tensor]:
        held_out = {f"held_out.{name}": torch.from_numpy(getattr(self.held_out, name)) for name in _HELD_OUT}
        return {name: getattr(self, name) for name in _FITTED} | held_out
