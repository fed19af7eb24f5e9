"""A dataset in normalised units, on the training device, to draw batches from."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.scales import Scales


class Batch(NamedTuple):
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor


class Replay:
    """Draws a transition with weight `exp(return_preference * r)`, r being its episode's return scaled to 0..1."""

    def __init__(self, dataset: Dataset, scales: Scales, return_preference: float, precision: torch.dtype) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(scales.reward_scale.device)

        self.columns = Batch(
            observations=scales.normalize_observations(on_device(dataset.observations)).to(precision),
            actions=scales.normalize_actions(on_device(dataset.actions)).clamp_(-1, 1),
            rewards=on_device(dataset.rewards) / scales.reward_scale,
            next_observations=scales.normalize_observations(on_device(dataset.next_observations)).to(precision),
            continues=on_device(~dataset.terminals).float(),
        )
        whole = dataset.whole_episodes()
        returns = np.where(whole, dataset.episode_returns, dataset.episode_returns[whole].mean())
        ranks = (returns - returns.min()) / (np.ptp(returns) or 1.0)
        weights = np.repeat(np.exp(return_preference * ranks), dataset.episode_lengths)
        self._weights = on_device(weights / weights.sum())
        self._cumulative_weights = self._weights.cumsum(0)[:-1]

    def sample(self, rows: int, generator: torch.Generator) -> Batch:
        draws = torch.rand(rows, dtype=torch.float64, device=generator.device, generator=generator)
        indices = torch.searchsorted(self._cumulative_weights, draws)
        return Batch(*(column.index_select(0, indices) for column in self.columns))

    def typical_value(self, discount: float) -> float:
        """The constant Q that best satisfies the Bellman equation on these transitions."""
        reward, continues = (self._weights @ x.double() for x in (self.columns.rewards, self.columns.continues))
        return float(reward / (1 - discount * continues))
