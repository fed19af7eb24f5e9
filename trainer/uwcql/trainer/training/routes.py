"""Forks: places where the logged episodes part ways. A clone of them all would steer between the routes."""

import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uwcql.protos.tensors import Doubles, Flags
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.windows import Windows
from uwcql.trainer.dynamics.descent import descend
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.networks.layers import Smooth
from uwcql.trainer.networks.scales import Scales

logger = logging.getLogger(__name__)

WIDTH, BATCH_SIZE, MAX_ROWS, VALUES_AT_ONCE = 64, 512, 50_000, 100_000
LEAST_DEVIATION, STATE_LIMIT = 0.02, 10
# For this share of the fit, both Gaussians count alike. Otherwise one would win everywhere before the other had moved.
EVEN_SHARE = 0.5
# A fork has two actions that lie this many deviations apart, and of which each has at least this share.
LEAST_GAP, LEAST_SHARE = 4.0, 0.1
# The likelier route is taken only if it has this share. Near a tie, the choice would flip from place to place.
CLEAR_SHARE = 0.75
# Routes part in few places, and an episode keeps to its own. Otherwise it is a switch that dithers or is tested at
# random, and its mean is the better action.
FORK_SHARE_RANGE, LEAST_LOYALTY = (0.002, 1 / 3), 0.75


class _Forks(NamedTuple):
    """For each step: whether it is at a fork, whether it takes the other route, and its action less the middle one."""

    is_fork: Tensor
    is_off: Tensor
    leanings: Tensor


def off_route(dataset: Dataset, scales: Scales, weights: Doubles, steps: int, seed: int) -> Flags:
    """A flag for each step that takes, at a fork, the route that a clone should not.

    It fits two Gaussians to the actions, in up to `steps` updates on rows that are drawn by their `weights`.
    """
    generator, count = torch.Generator().manual_seed(seed), len(weights)
    windows = Windows(dataset, scales.past.history if scales.past else 0)

    def seen(rows: Tensor) -> tuple[Tensor, Tensor]:
        at = rows.numpy()
        states = scales.states(torch.from_numpy(dataset.observations[at]), torch.from_numpy(windows.before(at)))
        actions = scales.normalize_actions(torch.from_numpy(dataset.actions[at]))
        return states.clamp(-STATE_LIMIT, STATE_LIMIT), actions.clamp(-1, 1)

    rows = Draws(torch.from_numpy(weights))(min(MAX_ROWS, 2 * count), generator)
    network = Smooth([scales.state_size, WIDTH, WIDTH, 1 + 3 * dataset.actions.shape[1]], generator)
    _fit_mixture(network, lambda: seen(rows[torch.randint(len(rows), (BATCH_SIZE,), generator=generator)]), steps)

    def forks_at(rows: Tensor) -> _Forks:
        parts = map(seen, rows.split(1 + VALUES_AT_ONCE // scales.state_size))
        found = [_forks(network(states), actions) for states, actions in parts]
        return _Forks(*map(torch.cat, zip(*found, strict=True)))

    here, then = forks_at(rows), forks_at((rows + 1) % count)
    fork_share = float(here.is_fork.float().mean())
    stays = ((here.leanings * then.leanings).sum(1) > 0)[here.is_fork & then.is_fork]
    if not (FORK_SHARE_RANGE[0] <= fork_share <= FORK_SHARE_RANGE[1] and stays.float().mean() >= LEAST_LOYALTY):
        return np.zeros(count, bool)
    logger.info("The logged episodes part ways in %.2g%% of their steps, and one route is cloned.", 100 * fork_share)
    return forks_at(torch.arange(count)).is_off.numpy()


def _fit_mixture(network: Smooth, draw_batch: Callable[[], tuple[Tensor, Tensor]], steps: int) -> None:
    updates = itertools.count()

    def batch_loss() -> Tensor:
        states, actions = draw_batch()
        log_odds, middles, gaps, deviations = _mixture(network(states))
        log_odds = log_odds * (next(updates) >= EVEN_SHARE * steps)
        log_shares = torch.stack([-log_odds, log_odds]).sigmoid().clamp(min=1e-3).log()
        errors = (actions - middles - torch.stack([-gaps, gaps]) / 2) / deviations
        return (deviations.log().sum(1) - (log_shares - errors.square().sum(2) / 2).logsumexp(0)).mean()

    descend(network, batch_loss, steps, rows=steps * BATCH_SIZE)  # it is too small to learn them by heart
    network.requires_grad_(False)


def _mixture(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The log odds of the second Gaussian, their middle, the way from the first to the second, and their deviation."""
    middles, gaps, spreads = outputs[:, 1:].chunk(3, dim=1)
    return outputs[:, 0], middles, gaps, spreads.sigmoid() + LEAST_DEVIATION


def _forks(outputs: Tensor, actions: Tensor) -> _Forks:
    log_odds, middles, gaps, deviations = _mixture(outputs)
    likelier_share, leanings = log_odds.abs().sigmoid(), actions - middles
    is_fork = ((gaps / deviations).norm(dim=1) >= LEAST_GAP) & (likelier_share <= 1 - LEAST_SHARE)
    # Any fixed direction settles a tie the same way all along the fork. This one has no symmetry to fall foul of.
    by_direction = gaps @ torch.arange(1, gaps.shape[1] + 1).rsqrt()
    chosen = torch.where(likelier_share >= CLEAR_SHARE, log_odds, by_direction)
    return _Forks(is_fork, is_fork & (chosen * (leanings * gaps / deviations.square()).sum(1) < 0), leanings)
