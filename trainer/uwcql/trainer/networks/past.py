"""What the networks see of an observation's past. `uwcql.protos.memory` describes a past."""

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.protos.memory import COUNTS, past_size
from uwcql.trainer.data.dataset import ROUNDING, Dataset
from uwcql.trainer.data.windows import sound_ages

# Normalised inputs are clamped to this size. No real one lies so far out, and it keeps every product finite.
INPUT_LIMIT = 1e6


def last_actions_in(states: Tensor, observation_size: int, action_size: int) -> tuple[Tensor, Tensor]:
    """The normalised last action of each state that has a past, and 1 where that is unknown, as (rows, 1)."""
    end = observation_size + action_size
    return states[:, observation_size:end].float(), states[:, end, None].float()


class PastFeatures(nn.Module):
    """The last action, whether that is unknown, the share of the window that is, and the changes from step to step.

    A plant moves little in a step, so its past steps are near copies, and a network would miss what lies between them.
    Whatever is unknown counts as 0, as if the plant had been at rest.
    """

    change_scale: Tensor
    lags: Tensor

    def __init__(self, observation_size: int, action_size: int, history: int) -> None:
        super().__init__()
        self.history, self._sizes = history, [observation_size, action_size]
        self.size = past_size(history, observation_size + action_size)
        self.register_buffer("change_scale", torch.ones(observation_size + action_size))
        self.register_buffer("lags", torch.arange(history, dtype=torch.float32).view(-1, 1), persistent=False)

    def fit(self, dataset: Dataset, fallback: Tensor) -> None:
        """Each column's change gets a deviation of 1. One that never changes is scaled by its entry of `fallback`."""
        follows = sound_ages(dataset)[1:] > 0
        for columns, values in zip(
            self.change_scale.split(self._sizes), (dataset.observations, dataset.actions), strict=True
        ):
            changes = np.diff(values, axis=0)[follows]
            deviation = np.sqrt(np.square(changes, dtype=np.float64).sum(0) / max(1, len(changes)))
            columns.copy_(torch.from_numpy(np.where(deviation > ROUNDING * np.abs(values[0]), deviation, 0)))
        self.change_scale.copy_(torch.where(self.change_scale > 0, self.change_scale, fallback))

    def last_actions(self, pasts: Tensor) -> Tensor:
        return pasts[:, self._sizes[0] : sum(self._sizes)]

    def forward(self, observations: Tensor, pasts: Tensor, normalized_last_actions: Tensor) -> Tensor:
        """From (rows, size) each to (rows, `size`). The first two are in the environment's units."""
        sensors = self._sizes[0]
        steps = pasts[:, :-COUNTS].reshape(-1, self.history, sum(self._sizes))
        seen, applied = steps[..., :sensors], steps[..., sensors:]
        known_observations, known_actions = pasts[:, -COUNTS:-1], pasts[:, -1:]
        newer = torch.cat([observations.unsqueeze(1), seen], dim=1)[:, :-1]
        seen_changes = (newer - seen) / self.change_scale[:sensors]
        has_action = known_actions.clamp(0, 1)
        parts = [
            normalized_last_actions * has_action,
            1 - has_action,
            1 - (known_observations / self.history).clamp(0, 1),
            self._known(seen_changes, known_observations, self.lags),
        ]
        if self.history > 1:
            applied_changes = (applied[:, :-1] - applied[:, 1:]) / self.change_scale[sensors:]
            # A move counts only with the observations behind it. Alone, the answer to a new setpoint would look wild.
            parts.append(self._known(applied_changes, known_observations, self.lags[1:]))
        return torch.cat(parts, dim=1)

    @staticmethod
    def _known(changes: Tensor, counts: Tensor, lags: Tensor) -> Tensor:
        return (changes.clamp(-INPUT_LIMIT, INPUT_LIMIT) * (counts.unsqueeze(1) - lags).clamp(0, 1)).flatten(1)
