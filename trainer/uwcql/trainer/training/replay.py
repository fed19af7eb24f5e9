"""A dataset in normalised units, on the training device, to draw batches from."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.recipes import algorithms_that_read
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.merit import episode_weights, merits, openings
from uwcql.trainer.data.windows import Windows, gather_pasts, takeover_counts
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.hardware.cpu import using_threads
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.training.routes import off_route

# The most logged steps that one row of a critic's batch may span.
MAX_SPAN = 16
# The most updates for finding the places where the logged episodes part ways.
ROUTE_STEPS = 1000


class Replay:
    def __init__(self, dataset: Dataset, scales: Scales, config: TrainConfig) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(scales.reward_scale.device)

        precision = getattr(torch, config.precision)
        in_opening = openings(dataset, config.opening_share)
        self._rows = config.batch_size
        self.steps = Batch(
            observations=scales.normalize_observations(on_device(dataset.observations)).to(precision),
            actions=scales.normalize_actions(on_device(dataset.actions)).clamp_(-1, 1),
            rewards=on_device(dataset.rewards) / scales.reward_scale,
            next_observations=scales.normalize_observations(on_device(dataset.next_observations)).to(precision),
            discounts=on_device(~dataset.terminals) * config.discount,
            openings=on_device(in_opening),
        )
        self._pasts = _Pasts(dataset, scales, on_device) if scales.past else None
        episode_merits, step_weights = merits(dataset), 1 + config.opening_preference * in_opening
        actor_weights, critic_weights = (
            dataset.episodes.per_step(episode_weights(episode_merits, preference)) * step_weights
            for preference in (config.return_preference, config.critic_return_preference)
        )
        if config.one_route and config.recipe in algorithms_that_read("one_route"):
            steps = min(ROUTE_STEPS, config.steps // 10, len(actor_weights) // 10)
            with using_threads(1):
                actor_weights *= ~off_route(dataset, copy.deepcopy(scales).cpu(), actor_weights, steps, config.seed)
        self._draw_for_actor, self._draw_for_critic = Draws(on_device(actor_weights)), Draws(on_device(critic_weights))
        self._critic_weights = on_device(critic_weights)
        self._following = on_device(_following_steps(dataset))
        self._coming_rewards = functional.pad(self.steps.rewards, (0, MAX_SPAN - 1)).unfold(0, MAX_SPAN, 1)
        self._offsets = on_device(np.arange(MAX_SPAN))
        self._powers = config.discount**self._offsets
        self._chances = config.trace_decay ** self._offsets[1:]

    def for_actor(self, generator: torch.Generator) -> Batch:
        """A batch in which each row is one logged step."""
        indices = self._draw_for_actor(self._rows, generator)
        batch = Batch(*(column.index_select(0, indices) for column in self.steps))
        return self._pasts.added_to(batch, indices, None, generator) if self._pasts else batch

    def for_critic(self, generator: torch.Generator) -> Batch:
        """A batch whose rows span up to `MAX_SPAN` logged steps.

        A row takes in each further step with the chance `trace_decay`, so on average its target is a λ-return.
        """
        first = self._draw_for_critic(self._rows, generator)
        reach = self._chances.new_empty(self._rows, 1).uniform_(generator=generator)
        further = (reach < self._chances).sum(1).minimum(self._following.index_select(0, first))
        last = first + further
        rewards = self._coming_rewards.index_select(0, first) * (self._offsets <= further.unsqueeze(1))
        batch = Batch(
            observations=self.steps.observations.index_select(0, first),
            actions=self.steps.actions.index_select(0, first),
            rewards=rewards @ self._powers,
            next_observations=self.steps.next_observations.index_select(0, last),
            discounts=self.steps.discounts.index_select(0, last) * self._powers.index_select(0, further),
            openings=self.steps.openings.index_select(0, first),
        )
        return self._pasts.added_to(batch, first, last, generator) if self._pasts else batch

    def typical_value(self) -> float:
        """The constant Q that best satisfies the Bellman equation on single steps."""
        chances = self._critic_weights / self._critic_weights.sum()
        reward, discount = (chances @ column.double() for column in (self.steps.rewards, self.steps.discounts))
        return float(reward / (1 - discount))


class _Pasts:
    """Gathers each batch's pasts as it is drawn, so that a longer history takes no more memory."""

    def __init__(self, dataset: Dataset, scales: Scales, on_device: Callable[[np.ndarray], Tensor]) -> None:
        assert scales.past
        self._scales, self._history = scales, scales.past.history
        self._observations, self._actions = on_device(dataset.observations), on_device(dataset.actions)
        self._next_observations = on_device(dataset.next_observations)
        self._known, self._lags = on_device(Windows(dataset, self._history).known), on_device(np.arange(self._history))

    def added_to(self, batch: Batch, first: Tensor, last: Tensor | None, generator: torch.Generator) -> Batch:
        """`batch`, whose rows span the steps `first` to `last`, with states in place of observations.

        Without `last`, as for an actor, nothing reads the next observations, and they stay as they are.
        """
        draws = self._known.new_empty(len(first), 3).uniform_(generator=generator)
        counts = takeover_counts(self._known[first, None].expand(-1, 2), draws, self._history)
        batch = batch._replace(
            observations=self._states(batch.observations, self._observations[first], first - 1, counts)
        )
        if last is None:
            return batch
        counts = counts + (last - first + 1).unsqueeze(1)
        return batch._replace(
            next_observations=self._states(batch.next_observations, self._next_observations[last], last, counts)
        )

    def _states(self, normalized: Tensor, observations: Tensor, newest: Tensor, counts: Tensor) -> Tensor:
        pasts = gather_pasts(self._observations, self._actions, newest, self._lags, counts, torch)
        return torch.cat([normalized, self._scales.past_features(observations, pasts).to(normalized.dtype)], dim=1)


def _following_steps(dataset: Dataset) -> NDArray[np.uint8]:
    """For each step, how many of the next ones carry straight on from it, as far as a row may span."""
    stretches = dataset.stretches()
    following = stretches.per_step(stretches.last_rows) - np.arange(len(dataset.rewards))
    return following.clip(max=MAX_SPAN - 1).astype(np.uint8)
