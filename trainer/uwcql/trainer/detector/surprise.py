"""`surprise`: how far a step lies from what two small models of the dynamics expect.

The forward model predicts the change of observation from the action. The inverse model predicts the action from the
change, which is the easier way round when feet strike the ground, and so sees weak motors and added mass sooner.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.algorithms.losses import student_loss
from uwcql.trainer.data.dataset import ROUNDING
from uwcql.trainer.hardware.cpu import cpu_precision, keep_freed_memory
from uwcql.trainer.networks.scales import INPUT_LIMIT
from uwcql.trainer.optimizers.soap import Soap

WIDTH, DEPTH = 128, 3
BATCH_SIZE, LEARNING_RATE, WARM_UP_STEPS = 1024, 2e-2, 30
# More passes over a small dataset would take as long as a large one, and learn it by heart.
MAX_PASSES = 100
# Nearly Gaussian: with heavier tails a model gives up on impacts, which then look like faults.
FREEDOM = 30
# Inputs that hardly vary are not blown up to the size of the others.
WHITENING_RIDGE = 0.03
# What a linear model leaves unexplained counts as at least this, so that exact relations do not magnify rounding.
LEAST_RESIDUAL = 1e-3
# The least deviation that a model may claim, as a share of that residual. It is raised after the fit, because a model
# is surest in calm phases, and would take the impact that ends one for a fault.
FITTED_FLOOR, SERVED_FLOOR = 0.03, 0.07


class Surprise(nn.Module):
    """Errors in deviations, for each observation dimension and then each action dimension."""

    mean: Tensor
    scale: Tensor
    residuals: Tensor

    def __init__(self, observations: Tensor, actions: Tensor, next_observations: Tensor, steps: int, seed: int) -> None:
        super().__init__()
        variables = _variables(observations, actions, next_observations)
        deviation, mean = torch.std_mean(variables, dim=0, correction=0)
        rounding = ROUNDING * torch.cat([part.abs().mean(0) for part in (observations, actions, next_observations)])
        scale = torch.where(deviation > rounding, deviation, 1.0)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        variables = variables.sub_(mean).div_(scale)
        covariance = (variables.T @ variables).double() / len(variables)

        parts = torch.arange(3).repeat_interleave(
            torch.tensor([part.shape[1] for part in (observations, actions, observations)])
        )
        hidden_parts = parts == 2, parts == 1  # from the forward model, and from the inverse one
        least = (rounding / scale).clamp(min=LEAST_RESIDUAL)
        maps = [_linear_residuals(covariance, hidden, least) for hidden in hidden_parts]
        self.register_buffer("residuals", torch.cat(maps, dim=1))

        def fit(hidden: Tensor, residual_map: Tensor) -> _Predictor:
            return _fit(variables, _whitening(covariance, ~hidden), variables @ residual_map, steps, seed)

        keep_freed_memory()
        # The products are too small to share out, so each model gets a core of its own.
        with ThreadPoolExecutor(2) as pool:
            self.forward_model, self.inverse_model = pool.map(fit, hidden_parts, maps)

    def forward(self, observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
        variables = _variables(observations, actions, next_observations)
        variables = ((variables - self.mean) / self.scale).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        both = zip(self.forward_model(variables), self.inverse_model(variables), strict=True)
        expected, spread = (torch.cat(parts, dim=1) for parts in both)
        return (variables @ self.residuals - expected) / (functional.softplus(spread) + SERVED_FLOOR)


def _variables(observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
    return torch.cat([observations, actions, next_observations - observations], dim=1)


class _Predictor(nn.Module):
    """The expected residuals, and their deviations before a softplus. It runs in the precision of its input."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        sizes = list(pairwise([inputs, *[WIDTH] * DEPTH, 2 * outputs]))
        self.weights = nn.ParameterList((2 * torch.rand(i, o, generator=generator) - 1) / i**0.5 for i, o in sizes)
        self.biases = nn.ParameterList(torch.zeros(o) for _, o in sizes)

    def forward(self, values: Tensor) -> tuple[Tensor, ...]:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            inputs = functional.silu(values) if layer else values
            values = torch.addmm(bias.to(values.dtype), inputs, weight.to(values.dtype))
        return values.float().chunk(2, dim=1)


def _fit(variables: Tensor, whitening: Tensor, targets: Tensor, steps: int, seed: int) -> _Predictor:
    generator, precision = torch.Generator().manual_seed(seed), getattr(torch, cpu_precision())
    inputs = (variables @ whitening).to(precision)
    model = _Predictor(inputs.shape[1], targets.shape[1], generator)
    optimizer = Soap(list(model.parameters()), precision)
    steps = min(steps, WARM_UP_STEPS + MAX_PASSES * len(inputs) // BATCH_SIZE)
    for step in range(steps):
        rows = torch.randint(len(inputs), (BATCH_SIZE,), generator=generator)
        expected, spread = model(inputs.index_select(0, rows))
        errors, deviations = targets.index_select(0, rows) - expected, functional.softplus(spread) + FITTED_FLOOR
        rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)
        optimizer.minimize(student_loss(errors, deviations, FREEDOM), rate)
    model.weights[0] = nn.Parameter(whitening @ model.weights[0].detach())  # so that it takes the variables themselves
    return model.requires_grad_(False)


def _whitening(covariance: Tensor, given: Tensor) -> Tensor:
    """From all variables to decorrelated copies of the given ones."""
    variances, directions = torch.linalg.eigh(covariance[given][:, given])
    whitening = covariance.new_zeros(len(given), len(variances))
    whitening[given] = (directions * (variances + WHITENING_RIDGE).rsqrt()) @ directions.T
    return whitening.float()


def _linear_residuals(covariance: Tensor, hidden: Tensor, least: Tensor) -> Tensor:
    """From all variables to what least squares on the others leaves of the hidden ones, scaled to a deviation of 1."""
    identity = torch.eye(len(hidden), dtype=covariance.dtype)
    padded, residuals = covariance + LEAST_RESIDUAL**2 * identity, identity[:, hidden]
    residuals[~hidden] = -torch.linalg.solve(padded[~hidden][:, ~hidden], covariance[~hidden][:, hidden])
    variances = (residuals * (covariance @ residuals)).sum(0)
    return (residuals / variances.maximum(least[hidden].square()).sqrt()).float()
