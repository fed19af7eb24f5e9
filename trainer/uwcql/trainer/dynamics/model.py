"""The detector's dynamics model. It takes and gives the environment's units, so it needs no run and no policy."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.networks.layers import Smooth
from uwcql.trainer.networks.past import INPUT_LIMIT

WIDTH, DEPTH = 128, 3
# The least deviation that a prediction may claim, as a share of what a linear fit leaves unexplained.
LEAST_DEVIATION = 0.03


class Prediction(NamedTuple):
    """The expected value and the standard deviation around it, both (rows, size)."""

    mean: Tensor
    deviation: Tensor


class Errors(NamedTuple):
    """What happened less what was expected, as (rows, size), in deviations of what a linear fit leaves unexplained."""

    errors: Tensor
    spreads: Tensor

    def deviations(self, floor: float = LEAST_DEVIATION) -> Tensor:
        """How large the model expects each error to be, in the same units. It is above `floor`."""
        return functional.softplus(self.spreads) + floor


def step_variables(observations: Tensor, actions: Tensor, next_observations: Tensor, *context: Tensor) -> Tensor:
    """Each step as one row: its observation, its action, the change of observation, and any features of its past."""
    return torch.cat([observations, actions, next_observations - observations, *context], dim=1)


class Correction(nn.Module):
    """A small network for what a linear fit misses. The hidden layers run in the precision of its input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = Smooth([inputs, *[WIDTH] * DEPTH, 2 * outputs])

    def forward(self, values: Tensor, linear_errors: Tensor) -> Errors:
        """From inputs (rows, inputs) and the linear fit's errors (rows, outputs) to the errors that are left."""
        expected, spreads = self.network(values).chunk(2, dim=1)
        return Errors(linear_errors - expected, spreads)


class Predictor(nn.Module):
    """Predicts the `hidden` columns of the standardised step variables from the others."""

    linear_errors: Tensor  # a matrix, from all the variables to the linear fit's errors

    def __init__(self, variables: int, hidden: slice) -> None:
        super().__init__()
        self.hidden = hidden
        self.register_buffer("linear_errors", torch.zeros(variables, hidden.stop - hidden.start))
        self.correction = Correction(*self.linear_errors.shape)

    def forward(self, variables: Tensor) -> Errors:
        errors: Errors = self.correction(variables, variables @ self.linear_errors)
        return errors


class DynamicsModel(nn.Module):
    """A forward and an inverse model of a plant.

    The forward model predicts the change of observation from the action. The inverse model predicts the action from
    the change, which is the easier way round when feet strike the ground.
    A model that was fitted with a `context`, the features of each step's past, takes one in each call. Only the forward
    model reads it: the inverse one would learn the logged controller from it, and take any other for a fault.
    `fit_dynamics` makes one, `state_dict` stores it, and `from_tensors` brings it back.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, observation_size: int, action_size: int, context_size: int = 0) -> None:
        super().__init__()
        self.context_start = 2 * observation_size + action_size
        variables = self.context_start + context_size
        self.register_buffer("mean", torch.zeros(variables))
        self.register_buffer("scale", torch.ones(variables))
        self.forward_model = Predictor(variables, slice(observation_size + action_size, self.context_start))
        self.inverse_model = Predictor(variables, slice(observation_size, observation_size + action_size))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        sensors, actions = (tensors[f"{name}_model.linear_errors"].shape[1] for name in ("forward", "inverse"))
        model = cls(sensors, actions, len(tensors["mean"]) - 2 * sensors - actions)
        prefix = "forward_model.correction.network."  # it is as wide as the member that it started from
        network = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        model.forward_model.correction.network = Smooth.joined([network], torch.float32)
        model.load_state_dict(tensors)
        return model.requires_grad_(False)

    def predict_next(self, observations: Tensor, actions: Tensor, *context: Tensor) -> Prediction:
        """The observations that follow `actions` (rows, action size) at `observations` (rows, observation size)."""
        return self._predict(self.forward_model, observations, observations, actions, observations, *context)

    def predict_actions(self, observations: Tensor, next_observations: Tensor, *context: Tensor) -> Prediction:
        """The actions that led from `observations` to `next_observations`, both (rows, observation size)."""
        usual = self.mean[self.inverse_model.hidden].expand(len(observations), -1)
        return self._predict(self.inverse_model, usual, observations, usual, next_observations, *context)

    def errors(self, observations: Tensor, actions: Tensor, next_observations: Tensor, *context: Tensor) -> Errors:
        """Both models' errors on steps that happened: the observation's columns, and then the action's."""
        variables = self._standardized(observations, actions, next_observations, *context)
        both = zip(self.forward_model(variables), self.inverse_model(variables), strict=True)
        return Errors(*(torch.cat(parts, dim=1) for parts in both))

    def _predict(self, predictor: Predictor, guess: Tensor, *step: Tensor) -> Prediction:
        """What `predictor` expects, in the environment's units.

        `step` has `guess` in place of what is to be predicted. Any guess, less its error, is the prediction.
        """
        missed = predictor(self._standardized(*step))
        units = self.scale[predictor.hidden] / predictor.linear_errors[predictor.hidden].diagonal()
        return Prediction(guess - missed.errors * units, missed.deviations() * units)

    def _standardized(self, *step: Tensor) -> Tensor:
        return ((step_variables(*step) - self.mean) / self.scale).clamp(-INPUT_LIMIT, INPUT_LIMIT)
