"""What a step earns and whether it ends its episode, as small networks learn them from the log."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from uwcql.trainer.dynamics.descent import BATCH_SIZE, WHITENING_RIDGE, descend, whitening_for
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.networks.layers import Smooth

WIDTH, WHITENED_ROWS = 64, 50_000
# A reward has little noise to learn by heart, and its peak sharpens slowly. So it gets this many times the passes.
REWARD_PASSES = 4
# Endings are rare, so they fill this many rows of each batch, and as many come from the few steps before them.
ENDING_ROWS, NEAR_STEPS = BATCH_SIZE // 8, 10


class Rewards:
    """A last step has a reward of its own, such as a bonus or a penalty, which must not leak into the steps near it."""

    def __init__(self, logged: Logged) -> None:
        self._logged, ends = logged, logged.terminals
        rows = Draws(logged.weights)(min(WHITENED_ROWS, 2 * logged.rows), torch.Generator().manual_seed(0))
        variables = _variables(*logged.steps(rows))
        self._mean = variables.double().mean(0).float()
        self._whitening = whitening_for(variables - self._mean, WHITENING_RIDGE)
        kinds = [logged.rewards[kind] if kind.any() else logged.rewards for kind in (~ends, ends)]
        self._means = torch.stack([rewards.mean() for rewards in kinds])
        self._units = torch.stack([rewards.std(correction=0) for rewards in kinds])

    def fit(self, steps: int, seed: int, on_update: Callable[[], None]) -> Smooth:
        logged, generator = self._logged, torch.Generator().manual_seed(seed)
        network, draw = Smooth([len(self._mean), WIDTH, WIDTH, 2], generator), Draws(logged.weights)

        def batch_loss() -> Tensor:
            on_update()
            rows = draw(BATCH_SIZE, generator)
            outputs, ended = network(self._inputs(*logged.steps(rows))), logged.terminals[rows].long()
            wanted = ((logged.rewards[rows] - self._means[ended]) / self._units[ended]).nan_to_num(0, 0, 0)
            return functional.mse_loss(outputs.gather(1, ended[:, None]).squeeze(1), wanted)

        descend(network, batch_loss, steps, REWARD_PASSES * logged.rows)
        return network

    def __call__(self, network: Smooth, step: tuple[Tensor, Tensor, Tensor], endings: Tensor) -> Tensor:
        """The expected reward of each step, whose chance of being the last is in `endings`. Both are (rows,)."""
        going_on, ending = (network(self._inputs(*step)) * self._units + self._means).unbind(1)
        return torch.lerp(going_on, ending, endings)

    def _inputs(self, *step: Tensor) -> Tensor:
        return (_variables(*step) - self._mean) @ self._whitening


class Endings:
    """They depend on the observation that a step leads to. If the action counted, a policy would learn to look safe."""

    def __init__(self, logged: Logged) -> None:
        self._logged, self._middle = logged, logged.next_observations[logged.sound].mean(0)
        self._share = float(logged.weights[logged.terminals].sum() / logged.weights.sum())
        self.occur = self._share > 0

    def fit(self, steps: int, seed: int, on_update: Callable[[], None]) -> Smooth:
        logged, generator = self._logged, torch.Generator().manual_seed(seed)
        network, ends = Smooth([len(self._middle), WIDTH, WIDTH, 1], generator), logged.terminals
        if not self.occur:
            return network
        is_near = ends[torch.arange(logged.rows) + logged.following] & (logged.following < NEAR_STEPS)
        total = logged.weights.sum()
        ending_boosts, near_boosts = (
            kind * (ENDING_ROWS / BATCH_SIZE * total / logged.weights[kind].sum().clamp(min=1e-30))
            for kind in (ends, is_near & ~ends)
        )
        boosts = 1 + (ending_boosts + near_boosts)
        weights = logged.weights * boosts
        # The log odds of an ending are so much higher in a batch than in the log.
        others = weights[~ends].sum() / logged.weights[~ends].sum() if self._share < 1 else boosts.max()
        draw, shift = Draws(weights), math.log(boosts[ends].max() / others)

        def batch_loss() -> Tensor:
            on_update()
            rows = draw(BATCH_SIZE, generator)
            log_odds = self._log_odds(network, logged.next_observations[rows]) + shift
            return functional.binary_cross_entropy_with_logits(log_odds, ends[rows].float())

        descend(network, batch_loss, steps, logged.rows)
        return network

    def __call__(self, network: Smooth, next_observations: Tensor) -> Tensor:
        """Each step's chance of being the last, as (rows,)."""
        if not self.occur:
            return next_observations.new_zeros(len(next_observations))
        return self._log_odds(network, next_observations).sigmoid()

    def _log_odds(self, network: Smooth, next_observations: Tensor) -> Tensor:
        log_odds: Tensor = network((next_observations - self._middle) / self._logged.deviations).squeeze(1)
        return log_odds


def _variables(observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
    return torch.cat([observations, actions, next_observations - observations], dim=1)
