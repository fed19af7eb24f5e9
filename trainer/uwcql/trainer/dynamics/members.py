"""The members of the dynamics ensemble: networks that each predict what the linear fit misses, and how surely."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from uwcql.trainer.dynamics.descent import BATCH_SIZE, FREEDOM, descend, student_loss
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.linear import Linear
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.networks.layers import Smooth

DEPTH, WIDTH_STEP, MAX_WIDTH, UNITS_A_COLUMN = 3, 64, 192, 12
# The least deviation that a member may claim, as a share of what the linear fit leaves unexplained.
LEAST_DEVIATION = 0.01
ROWS_AT_ONCE = 8192
# If so brief a fit leaves this share of the linear fit's errors, they are noise, and a longer one would gain nothing.
BRIEF_STEPS, MOSTLY_NOISE = 300, 0.85


def means_and_deviations(outputs: Tensor) -> tuple[Tensor, Tensor]:
    means, spreads = outputs.chunk(2, dim=-1)
    return means, functional.softplus(spreads) + LEAST_DEVIATION


def member_data(logged: Logged, linear: Linear) -> tuple[Tensor, Tensor]:
    """`Linear.of_logged` for every step, with the inputs in the precision that the members run in."""
    parts = [linear.of_logged(logged, rows) for rows in torch.arange(logged.rows).split(ROWS_AT_ONCE)]
    precision = getattr(torch, cpu_precision())
    return torch.cat([inputs.to(precision) for inputs, _ in parts]), torch.cat([targets for _, targets in parts])


def fit_member(
    logged: Logged, linear: Linear, data: tuple[Tensor, Tensor], steps: int, seed: int, on_update: Callable[[], None]
) -> Smooth:
    """The better, on held-out steps, of a brief fit and one of `steps` updates, which may learn the noise by heart.

    `data` is from `member_data`. `on_update` may raise, to stop the fit.
    """
    unseen = torch.nonzero(logged.held_out & logged.has_past(int(linear.window))).squeeze(1)
    if not len(unseen) or steps <= BRIEF_STEPS:
        return _fit(logged, linear, data, steps, seed, on_update)
    inputs, targets = (part[unseen[:: 1 + len(unseen) // ROWS_AT_ONCE]] for part in data)

    @torch.no_grad()
    def share_left(network: Smooth) -> float:
        errors = (targets - means_and_deviations(network(inputs))[0]) * ~linear.replayed
        return float(errors.abs().sum() / targets.abs().sum())

    brief = _fit(logged, linear, data, BRIEF_STEPS, seed, on_update)
    if not share_left(brief) < MOSTLY_NOISE:
        return brief
    return min(brief, _fit(logged, linear, data, steps, seed, on_update), key=share_left)


def _fit(
    logged: Logged, linear: Linear, data: tuple[Tensor, Tensor], steps: int, seed: int, on_update: Callable[[], None]
) -> Smooth:
    generator, (inputs, targets) = torch.Generator().manual_seed(seed), data
    width = min(MAX_WIDTH, WIDTH_STEP * math.ceil(UNITS_A_COLUMN * logged.step_size / WIDTH_STEP))
    network = Smooth([inputs.shape[1], *[width] * DEPTH, 2 * targets.shape[1]], generator)
    draw, predicted = Draws(logged.weights * logged.has_past(int(linear.window))), (~linear.replayed).float()

    def batch_loss() -> Tensor:
        on_update()
        rows = draw(BATCH_SIZE, generator)
        means, deviations = means_and_deviations(network(inputs.index_select(0, rows)))
        # A plain likelihood polishes the calm steps and gives up on impacts, whose errors are what a rollout adds up.
        weights = deviations.detach() * (predicted / deviations.detach().mean(0))
        return student_loss(targets.index_select(0, rows) - means, deviations, FREEDOM, weights)

    descend(network, batch_loss, steps, logged.rows)
    return network
