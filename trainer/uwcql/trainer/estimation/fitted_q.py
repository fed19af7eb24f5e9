"""Fitted Q evaluation (Le et al., 2019) over a finite horizon. All is in normalised units (see `scales`)."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.optimizers.adam import Adam

MEMBERS, WIDTH, BATCH_SIZE = 4, 128, 256
LEARNING_RATE = 2e-3
# The targets move often enough to carry rewards back over this many times `1 / (1 - discount)` steps.
HORIZONS = 8


class Transitions(NamedTuple):
    """The rows to fit on. `next_actions` are the judged policy's, and `episodes` numbers each row's episode."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    next_actions: Tensor
    goes_on: Tensor
    episodes: Tensor


class FittedQ:
    """Critics that each learn from their own resampling of the episodes, so that their spread shows what luck does."""

    def __init__(
        self, data: Transitions, discount: float, horizon: int, steps: int, generator: torch.Generator
    ) -> None:
        self._discount, self._horizon = discount, horizon
        inputs = data.observations.shape[1] + 1 + data.actions.shape[1]
        self._critics = critics = Critics(MEMBERS, inputs, WIDTH, True, generator)
        torch.nn.init.constant_(critics.output.bias, float(data.rewards.mean()))
        torch.nn.init.zeros_(critics.output.weight)
        targets, optimizer = copy.deepcopy(critics).requires_grad_(False), Adam(critics, LEARNING_RATE)
        weights = torch.empty(MEMBERS, int(data.episodes.max()) + 1).exponential_(generator=generator)
        rate = min(1, HORIZONS * min(horizon, 1 / (1 - discount)) / steps)
        for step in trange(steps, desc="estimate", unit="step", disable=None, leave=False):
            rows = torch.randint(len(data.rewards), (BATCH_SIZE,), generator=generator)
            batch = Transitions(*(column.index_select(0, rows) for column in data))
            # The dynamics do not depend on the time, so any row can stand for any number of steps left.
            left = torch.randint(1, horizon + 1, (BATCH_SIZE,), generator=generator)
            following = self._values(targets, batch.next_observations, batch.next_actions, left - 1)
            errors = (
                self._values(critics, batch.observations, batch.actions, left)
                - batch.rewards
                - discount * batch.goes_on * following
            )
            optimizer.learning_rate.fill_(LEARNING_RATE * min(1, 2 * (1 - step / steps)))
            optimizer.minimize((weights[:, batch.episodes] * errors.square()).mean())
            with torch.no_grad():
                torch._foreach_lerp_([*targets.parameters()], [*critics.parameters()], rate)

    @torch.no_grad()
    def values(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Each member's value of these actions with the whole horizon ahead, as (members, rows)."""
        return self._values(self._critics, observations, actions, torch.full((len(actions),), self._horizon))

    def _values(self, critics: Critics, observations: Tensor, actions: Tensor, steps_left: Tensor) -> Tensor:
        """The discounted sum of the rewards of `steps_left` (rows,) steps, as (members, rows).

        A critic predicts their mean, which keeps its output near 1 and makes the sum 0 when no step is left.
        """
        weight_left = 1 - self._discount**steps_left
        inputs = torch.cat([observations, weight_left.unsqueeze(1).to(observations.dtype)], dim=1)
        values: Tensor = critics(inputs, actions) * (weight_left / (1 - self._discount))
        return values
