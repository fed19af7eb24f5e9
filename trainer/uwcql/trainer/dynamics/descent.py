"""How every network of a dynamics model is fitted: on whitened inputs, by SOAP, to a likelihood."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.optimizers.soap import Soap

BATCH_SIZE, LEARNING_RATE, WARM_UP_STEPS = 1024, 2e-2, 30
# More passes over a small dataset would take as long as a large one, and learn it by heart.
MAX_PASSES = 100
# Nearly Gaussian: with heavier tails a model gives up on impacts.
FREEDOM = 30
# Inputs that hardly vary are not blown up to the size of the others.
WHITENING_RIDGE = 0.03


def descend(
    network: nn.Module, batch_loss: Callable[[], Tensor], steps: int, rows: int, rate: float = LEARNING_RATE
) -> None:
    """Make up to `steps` updates, each on a new `batch_loss`. `rows` is the size of the data."""
    optimizer = Soap(list(network.parameters()), getattr(torch, cpu_precision()))
    steps = min(steps, WARM_UP_STEPS + MAX_PASSES * rows // BATCH_SIZE)
    for step in range(steps):
        optimizer.minimize(batch_loss(), rate * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps))


def student_loss(errors: Tensor, deviations: Tensor, freedom: float, weights: Tensor | float = 1.0) -> Tensor:
    """The mean negative log density of Student's t, less its constant.

    Args:
        errors: (rows, size), what happened less what was predicted.
        deviations: (rows, size), the predicted scale of each error. Above 0.
        freedom: the degrees of freedom. The fewer, the less an outlier counts.
        weights: (rows, size), or one number for all.
    """
    terms = (freedom + 1) / 2 * torch.log1p((errors / deviations).square() / freedom) + deviations.log()
    return (weights * terms).mean()


def whitening_of(covariance: Tensor, ridge: float) -> Tensor:
    """The matrix that decorrelates centred variables, and gives each a variance of 1, or less if it had near none."""
    variances, directions = torch.linalg.eigh(covariance)
    whitening: Tensor = (directions * (variances.clamp(min=0) + ridge).rsqrt()) @ directions.T
    return whitening


def whitening_for(centred: Tensor, ridge: float, least: Tensor | float = 0.0) -> Tensor:
    """`whitening_of` for rows (rows, size) in any units. A column with a deviation of `least` or less is left out."""
    covariance = centred.double().T @ centred.double() / len(centred)
    deviations = covariance.diagonal().sqrt()
    inverses = torch.where(deviations > least, 1 / deviations, 0)
    return (inverses[:, None] * whitening_of(covariance * inverses * inverses[:, None], ridge)).float()
