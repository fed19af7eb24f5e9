"""Fitting a dynamics model to logged steps: first by least squares, and then a network to what that leaves."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from uwcql.trainer.data.dataset import ROUNDING
from uwcql.trainer.dynamics.model import Correction, DynamicsModel, Predictor, step_variables
from uwcql.trainer.hardware.cpu import cpu_precision, keep_freed_memory
from uwcql.trainer.optimizers.soap import Soap

BATCH_SIZE, LEARNING_RATE, WARM_UP_STEPS = 1024, 2e-2, 30
# More passes over a small dataset would take as long as a large one, and learn it by heart.
MAX_PASSES = 100
# Nearly Gaussian: with heavier tails a model gives up on impacts, which then look like faults.
FREEDOM = 30
# Inputs that hardly vary are not blown up to the size of the others.
WHITENING_RIDGE = 0.03
# What a linear model leaves unexplained counts as at least this, so that exact relations do not magnify rounding.
LEAST_RESIDUAL = 1e-3


def fit_dynamics(
    observations: Tensor, actions: Tensor, next_observations: Tensor, *context: Tensor, steps: int, seed: int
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
        predictor.correction = fit_correction(variables, whitening, targets, steps, seed)

    keep_freed_memory()
    # The products are too small to share out, so each network gets a core of its own.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, (model.forward_model, model.inverse_model)))
    return model.requires_grad_(False)


def student_loss(errors: Tensor, deviations: Tensor, freedom: float) -> Tensor:
    """The mean negative log density of Student's t, less its constant.

    Args:
        errors: (rows, size), what happened less what was predicted.
        deviations: (rows, size), the predicted scale of each error. Above 0.
        freedom: the degrees of freedom. The fewer, the less an outlier counts.
    """
    return ((freedom + 1) / 2 * torch.log1p((errors / deviations).square() / freedom) + deviations.log()).mean()


def fit_correction(variables: Tensor, whitening: Tensor, targets: Tensor, steps: int, seed: int) -> Correction:
    """A network that predicts `targets` (rows, outputs) from `variables @ whitening`, and takes `variables`."""
    generator, precision = torch.Generator().manual_seed(seed), getattr(torch, cpu_precision())
    inputs = (variables @ whitening).to(precision)
    network = Correction(inputs.shape[1], targets.shape[1])
    for layer in network.layers:
        shape = layer.get_parameter("weight").shape
        layer.weight = nn.Parameter((2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5)
    optimizer = Soap(list(network.parameters()), precision)
    steps = min(steps, WARM_UP_STEPS + MAX_PASSES * len(inputs) // BATCH_SIZE)
    for step in range(steps):
        rows = torch.randint(len(inputs), (BATCH_SIZE,), generator=generator)
        missed = network(inputs.index_select(0, rows), targets.index_select(0, rows))
        rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)
        optimizer.minimize(student_loss(missed.errors, missed.deviations(), FREEDOM), rate)
    # With the whitening folded into its first layer, the network takes the variables themselves.
    first = network.layers[0]
    first.weight = nn.Parameter((whitening @ first.get_parameter("weight").detach()[0]).unsqueeze(0))
    return network


def _whitening(covariance: Tensor, given: Tensor) -> Tensor:
    """The matrix that takes all the variables to decorrelated copies of the `given` ones."""
    variances, directions = torch.linalg.eigh(covariance[given][:, given])
    whitening = covariance.new_zeros(len(given), len(variances))
    whitening[given] = (directions * (variances + WHITENING_RIDGE).rsqrt()) @ directions.T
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
