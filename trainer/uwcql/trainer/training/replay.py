"""A dataset in normalised units, on the training device, to draw batches from."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from uwcql.protos.tensors import Floats
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.training.merit import episode_weights, merits

# The most logged steps that one row of a critic's batch may span.
MAX_SPAN = 16


class Replay:
    def __init__(self, dataset: Dataset, scales: Scales, config: TrainConfig) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(scales.reward_scale.device)

        precision = getattr(torch, config.precision)
        openings = _openings(dataset, config.opening_share)
        self._rows = config.batch_size
        self.steps = Batch(
            observations=scales.normalize_observations(on_device(dataset.observations)).to(precision),
            actions=scales.normalize_actions(on_device(dataset.actions)).clamp_(-1, 1),
            rewards=on_device(dataset.rewards) / scales.reward_scale,
            next_observations=scales.normalize_observations(on_device(dataset.next_observations)).to(precision),
            discounts=on_device(~dataset.terminals) * config.discount,
            openings=on_device(openings),
        )
        episode_merits, step_weights = merits(dataset), 1 + config.opening_preference * openings
        self._actor_shares, self._critic_shares = (
            on_device(_cumulative_shares(episode_weights(episode_merits, preference), dataset, step_weights))
            for preference in (config.return_preference, config.critic_return_preference)
        )
        self._following = on_device(_following_steps(dataset))
        self._coming_rewards = functional.pad(self.steps.rewards, (0, MAX_SPAN - 1)).unfold(0, MAX_SPAN, 1)
        self._offsets = on_device(np.arange(MAX_SPAN))
        self._powers = config.discount**self._offsets
        self._chances = config.trace_decay ** self._offsets[1:]

    def for_actor(self, generator: torch.Generator) -> Batch:
        """A batch in which each row is one logged step."""
        indices = self._draw(self._actor_shares, generator)
        return Batch(*(column.index_select(0, indices) for column in self.steps))

    def for_critic(self, generator: torch.Generator) -> Batch:
        """A batch whose rows span up to `MAX_SPAN` logged steps.

        A row takes in each further step with the chance `trace_decay`, so on average its target is a λ-return.
        """
        first = self._draw(self._critic_shares, generator)
        reach = self._chances.new_empty(self._rows, 1).uniform_(generator=generator)
        further = (reach < self._chances).sum(1).minimum(self._following.index_select(0, first))
        last = first + further
        rewards = self._coming_rewards.index_select(0, first) * (self._offsets <= further.unsqueeze(1))
        return Batch(
            observations=self.steps.observations.index_select(0, first),
            actions=self.steps.actions.index_select(0, first),
            rewards=rewards @ self._powers,
            next_observations=self.steps.next_observations.index_select(0, last),
            discounts=self.steps.discounts.index_select(0, last) * self._powers.index_select(0, further),
            openings=self.steps.openings.index_select(0, first),
        )

    def typical_value(self) -> float:
        """The constant Q that best satisfies the Bellman equation on single steps."""
        chances = self._critic_shares.diff(prepend=self._critic_shares.new_zeros(1))
        reward, discount = (chances @ column.double() for column in (self.steps.rewards, self.steps.discounts))
        return float(reward / (1 - discount))

    def _draw(self, cumulative_shares: Tensor, generator: torch.Generator) -> Tensor:
        draws = cumulative_shares.new_empty(self._rows).uniform_(generator=generator)
        return torch.searchsorted(cumulative_shares[:-1], draws)


def _openings(dataset: Dataset, share: float) -> Floats:
    """For each step, `Batch.openings`."""
    if not share:
        return np.zeros_like(dataset.rewards)
    episodes = dataset.episodes
    openings: Floats = (
        (1 - episodes.ages() / episodes.per_step(share * episodes.lengths)).clip(min=0).astype(np.float32)
    )
    return openings


def _cumulative_shares(weights: NDArray[np.float64], dataset: Dataset, step_weights: Floats) -> NDArray[np.float64]:
    """For each step, the chance of drawing it or an earlier one. `weights` has one for each episode."""
    totals = (dataset.episodes.per_step(weights) * step_weights).cumsum()
    shares: NDArray[np.float64] = totals / totals[-1]
    return shares


def _following_steps(dataset: Dataset) -> NDArray[np.uint8]:
    """For each step, how many of the next ones carry straight on from it, as far as a row may span."""
    is_last = dataset.terminals.copy()
    is_last[dataset.episodes.last_rows] = True
    is_last[:-1] |= (dataset.next_observations[:-1] != dataset.observations[1:]).any(axis=1)  # thinned or shuffled logs
    if dataset.before_holes is not None:  # a plant at rest looks the same on both sides of a hole
        is_last |= dataset.before_holes
    ends = np.flatnonzero(is_last)
    following = np.repeat(ends, np.diff(ends, prepend=-1)) - np.arange(len(is_last))
    return following.clip(max=MAX_SPAN - 1).astype(np.uint8)
