"""Fitting a dynamics model to logged steps: first by least squares, and then a network to what that leaves."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.data.dataset import ROUNDING
from uwcql.trainer.dynamics.descent import (
    BATCH_SIZE,
    FREEDOM,
    LEARNING_RATE,
    WHITENING_RIDGE,
    descend,
    student_loss,
    whitening_of,
)
from uwcql.trainer.dynamics.head_start import HeadStart
from uwcql.trainer.dynamics.model import Correction, DynamicsModel, Predictor, step_variables
from uwcql.trainer.hardware.cpu import cpu_precision, keep_freed_memory

# What a linear model leaves unexplained counts as at least this, so that exact relations do not magnify rounding.
LEAST_RESIDUAL = 1e-3
# A network that starts from a member of the ensemble needs only this share of the updates, at this rate.
TUNING_SHARE, TUNING_RATE = 0.4, 5e-3


def fit_dynamics(
    observations: Tensor,
    actions: Tensor,
    next_observations: Tensor,
    *context: Tensor,
    steps: int,
    seed: int,
    start: HeadStart | None = None,
) -> DynamicsModel:
    """Each tensor is (rows, size), in the environment's units. Each of the two networks gets up to `steps` updates."""
    model = DynamicsModel(observations.shape[1], actions.shape[1], sum(part.shape[1] for part in context))
    variables = step_variables(observations, actions, next_observations, *context)
    deviation, model.mean = torch.std_mean(variables, dim=0, correction=0)
    rounding = ROUNDING * torch.cat(
        [part.abs().mean(0) for part in (observations, actions, next_observations, *context)]
    )
    model.scale = torch.where(deviation > rounding, deviation, 1.0)
    variables = variables.sub_(model.mean).div_(model.scale)
    covariance = (variables.T @ variables).double() / len(variables)
    least = (rounding / model.scale).clamp(min=LEAST_RESIDUAL)

    def fit(predictor: Predictor) -> None:
        hidden = torch.zeros(len(covariance), dtype=torch.bool)
        hidden[predictor.hidden] = True
        given = ~hidden
        given[model.context_start :] = predictor is model.forward_model
        predictor.linear_errors = _linear_errors(covariance, hidden, given, least)
        whitening, targets = _whitening(covariance, given), variables @ predictor.linear_errors
        predictor.correction = fit_correction(
            variables, whitening, targets, steps, seed, start if predictor is model.forward_model else None
        )

    keep_freed_memory()
    # The products are too small to share out, so each network gets a core of its own.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, (model.forward_model, model.inverse_model)))
    return model.requires_grad_(False)


def fit_correction(
    variables: Tensor, whitening: Tensor, targets: Tensor, steps: int, seed: int, start: HeadStart | None = None
) -> Correction:
    """A network that predicts `targets` (rows, outputs) from `variables @ whitening`, and takes `variables`."""
    generator, precision = torch.Generator().manual_seed(seed), getattr(torch, cpu_precision())
    inputs = (variables @ whitening).to(precision)
    network = Correction(inputs.shape[1], targets.shape[1])
    if start:
        network.network, steps = start.network(inputs), math.ceil(TUNING_SHARE * steps)
    else:
        for layer in network.network.layers:
            shape = layer.get_parameter("weight").shape
            layer.weight = nn.Parameter((2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5)

    def batch_loss() -> Tensor:
        rows = torch.randint(len(inputs), (BATCH_SIZE,), generator=generator)
        missed = network(inputs.index_select(0, rows), targets.index_select(0, rows))
        return student_loss(missed.errors, missed.deviations(), FREEDOM)

    descend(network, batch_loss, steps, len(inputs), TUNING_RATE if start else LEARNING_RATE)
    # A constant sensor needs no correction, and a plant at rest would add the least error in one up to an alarm.
    is_needed = functional.pad(targets.any(0), (0, targets.shape[1]), value=True)
    for weight in network.network.layers[-1].parameters():
        weight.detach().mul_(is_needed)
    # With the whitening folded into its first layer, the network takes the variables themselves.
    first = network.network.layers[0]
    first.weight = nn.Parameter((whitening @ first.get_parameter("weight").detach()[0]).unsqueeze(0))
    return network


def _whitening(covariance: Tensor, given: Tensor) -> Tensor:
    """The matrix that takes all the variables to decorrelated copies of the `given` ones."""
    whitening = covariance.new_zeros(len(given), int(given.sum()))
    whitening[given] = whitening_of(covariance[given][:, given], WHITENING_RIDGE)
    return whitening.float()


def _linear_errors(covariance: Tensor, hidden: Tensor, given: Tensor, least: Tensor) -> Tensor:
    """The matrix that takes all the variables to the errors of a least-squares fit of the `hidden` ones to the `given`.

    Each error is divided by its deviation, or by its entry of `least` if that is larger.
    """
    identity = torch.eye(len(hidden), dtype=covariance.dtype)
    padded, residuals = covariance + LEAST_RESIDUAL**2 * identity, identity[:, hidden]
    residuals[given] = -torch.linalg.solve(padded[given][:, given], covariance[given][:, hidden])
    variances = (residuals * (covariance @ residuals)).sum(0)
    return (residuals / variances.maximum(least[hidden].square()).sqrt()).float()
