"""The map between the environment's units and those that the networks see."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.trainer.data.dataset import ROUNDING, Dataset
from uwcql.trainer.data.glitches import plausible_range
from uwcql.trainer.networks.past import INPUT_LIMIT, PastFeatures


class Scales(nn.Module):
    """Observations get mean 0 and deviation 1, actions the range -1..1, and rewards a root mean square of 1.

    A state is what the networks take: a normalised observation and then, with a history, the features of its past.
    """

    observation_mean: Tensor
    observation_scale: Tensor
    action_low: Tensor
    action_high: Tensor
    reward_scale: Tensor

    def __init__(
        self, observation_size: int, action_low: Sequence[float], action_high: Sequence[float], history: int = 0
    ) -> None:
        super().__init__()
        self.past = PastFeatures(observation_size, len(action_low), history) if history else None
        self.state_size = observation_size + (self.past.size if self.past else 0)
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
        if self.past:
            self.past.fit(dataset, torch.cat([self.observation_scale, self._action_units()]))
        if scale_rewards:
            self.reward_scale.fill_(float(np.sqrt(np.square(dataset.rewards, dtype=np.float64).mean())) or 1.0)

    def normalize_observations(self, observations: Tensor) -> Tensor:
        centred = observations - self.observation_mean
        return centred.div_(self.observation_scale).clamp_(-INPUT_LIMIT, INPUT_LIMIT)

    def states(self, observations: Tensor, pasts: Tensor | None) -> Tensor:
        normalized = self.normalize_observations(observations)
        return torch.cat([normalized, self.past_features(observations, pasts)], dim=1) if self.past else normalized

    def past_features(self, observations: Tensor, pasts: Tensor | None) -> Tensor:
        """As (rows, features). There are none without a history."""
        if self.past is None or pasts is None:
            return observations[:, :0]
        features: Tensor = self.past(observations, pasts, self.normalize_actions(self.past.last_actions(pasts)))
        return features

    def usual_moves(self) -> Tensor:
        """How far each normalised action moves in a logged step. It needs a history."""
        assert self.past
        return self.past.change_scale[len(self.observation_scale) :] / self._action_units()

    def normalize_actions(self, actions: Tensor) -> Tensor:
        centred = actions - (self.action_low + (self.action_high - self.action_low) / 2)
        return centred.div_(self._action_units()).clamp_(-INPUT_LIMIT, INPUT_LIMIT)

    def _action_units(self) -> Tensor:
        half_range = (self.action_high - self.action_low) / 2
        return torch.where(half_range > 0, half_range, 1.0)

    def restore_actions(self, actions: Tensor) -> Tensor:
        half_range = (self.action_high - self.action_low) / 2
        # Rounding can put a saturated action one step outside its bound.
        return (actions * half_range + (self.action_low + half_range)).clamp(self.action_low, self.action_high)
