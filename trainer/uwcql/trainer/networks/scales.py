"""The map between the environment's units and those that the networks see."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.trainer.data.dataset import ROUNDING, Dataset
from uwcql.trainer.data.glitches import plausible_range

# Normalised inputs are clamped to this size. No real one lies so far out, and it keeps every product finite.
INPUT_LIMIT = 1e6


class Scales(nn.Module):
    """Observations get mean 0 and deviation 1, actions the range -1..1, and rewards a root mean square of 1."""

    observation_mean: Tensor
    observation_scale: Tensor
    action_low: Tensor
    action_high: Tensor
    reward_scale: Tensor

    def __init__(self, observation_size: int, action_low: Sequence[float], action_high: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("observation_mean", torch.zeros(observation_size))
        self.register_buffer("observation_scale", torch.ones(observation_size))
        self.register_buffer("action_low", torch.tensor(action_low))
        self.register_buffer("action_high", torch.tensor(action_high))
        self.register_buffer("reward_scale", torch.ones(()))

    def fit(self, dataset: Dataset, scale_rewards: bool) -> None:
        observations = torch.from_numpy(dataset.observations.clip(*plausible_range(dataset.observations)))
        deviation, mean = torch.std_mean(observations, dim=0, correction=0)
        self.observation_mean.copy_(mean)
        self.observation_scale.copy_(torch.where(deviation > ROUNDING * mean.abs(), deviation, 1.0))
        if scale_rewards:
            self.reward_scale.fill_(float(np.sqrt(np.square(dataset.rewards, dtype=np.float64).mean())) or 1.0)

    def normalize_observations(self, observations: Tensor) -> Tensor:
        centred = observations - self.observation_mean
        return centred.div_(self.observation_scale).clamp_(-INPUT_LIMIT, INPUT_LIMIT)

    def normalize_actions(self, actions: Tensor) -> Tensor:
        half_range = (self.action_high - self.action_low) / 2
        centred = actions - (self.action_low + half_range)
        return centred.div_(torch.where(half_range > 0, half_range, 1.0)).clamp_(-INPUT_LIMIT, INPUT_LIMIT)

    def restore_actions(self, actions: Tensor) -> Tensor:
        half_range = (self.action_high - self.action_low) / 2
        # Rounding can put a saturated action one step outside its bound.
        return (actions * half_range + (self.action_low + half_range)).clamp(self.action_low, self.action_high)
