"""Networks from observations to actions within -1..1. All work in normalised units (see `scales`)."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.networks.layers import Dense, leaky_clamp
from uwcql.trainer.networks.past import last_actions_in
from uwcql.trainer.networks.scales import Scales

LOG_DEVIATION_RANGE = (-5.0, 2.0)
# Logged actions often lie on a bound, where a tanh-Gaussian has no density.
INSIDE_BOUNDS = 1 - 1e-3


class _Perceptron(nn.Module):
    """Two hidden layers, which run in the precision of the observations, and an output layer in float32."""

    def __init__(self, inputs: int, outputs: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.first = Dense(1, inputs, width, generator)
        self.second = Dense(1, width, width, generator)
        self.output = Dense(1, width, outputs, generator)

    def outputs(self, observations: Tensor) -> Tensor:
        hidden = self.second(self.first(observations.unsqueeze(0)).relu_()).relu_()
        outputs: Tensor = self.output(hidden.float()).squeeze(0)
        return outputs


class Actor(_Perceptron):
    """A deterministic policy: (rows, observation) to (rows, action)."""

    def forward(self, observations: Tensor) -> Tensor:
        return self.outputs(observations).tanh()


class SteppingActor(Actor):
    """A policy with a history, which moves on from the last action, as a controller in velocity form does.

    A network that gave the action itself would have to copy the last one almost exactly, since what it adds by mistake
    piles up like an integral. Only where no last action is known does this one give the action itself.
    """

    usual_moves: Tensor
    tolerances: Tensor  # of its cloning loss

    def __init__(self, scales: Scales, width: int, generator: torch.Generator) -> None:
        observation_size, action_size = len(scales.observation_scale), len(scales.action_low)
        super().__init__(scales.state_size, 2 * action_size, width, generator)
        self._last_actions = partial(last_actions_in, observation_size=observation_size, action_size=action_size)
        self.register_buffer("usual_moves", torch.ones(action_size))
        self.register_buffer("tolerances", torch.ones(action_size))

    def forward(self, observations: Tensor) -> Tensor:
        last, is_unknown = self._last_actions(observations)
        moves, afresh = self.outputs(observations).chunk(2, dim=1)
        moved = leaky_clamp(last.clamp(-1, 1) + moves * self.usual_moves, -1, 1, self.usual_moves)
        actions: Tensor = moved * (1 - is_unknown) + afresh.tanh() * is_unknown
        return actions


class GaussianActor(Actor):
    """SAC's policy, with its entropy temperature. Called as an `Actor`, it acts without noise."""

    def __init__(self, observation_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__(observation_size, 2 * action_size, width, generator)
        self.action_size = action_size
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def forward(self, observations: Tensor) -> Tensor:
        return self.outputs(observations)[:, : self.action_size].tanh()

    def sample(self, observations: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Differentiable draws (rows, count, action), and their log densities (rows, count)."""
        means, log_deviations = self.outputs(observations).unsqueeze(1).chunk(2, dim=-1)
        log_deviations = log_deviations.clamp(*LOG_DEVIATION_RANGE)
        noise = means.new_empty(len(means), count, self.action_size).normal_(generator=generator)
        unsquashed = torch.addcmul(means, noise, log_deviations.exp())
        return unsquashed.tanh(), squashed_log_density(unsquashed, noise, log_deviations)


class BehaviourModel(_Perceptron):
    """The density of the data's actions, as a mixture of tanh-Gaussians."""

    COMPONENTS = 5

    def __init__(self, observation_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__(observation_size, self.COMPONENTS * (1 + 2 * action_size), width, generator)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The log density of each row's action, (rows,)."""
        components = self.outputs(observations).unflatten(-1, (self.COMPONENTS, -1))
        log_shares = components[..., 0].log_softmax(-1)
        means, log_deviations = components[..., 1:].chunk(2, dim=-1)
        log_deviations = log_deviations.clamp(*LOG_DEVIATION_RANGE)
        unsquashed = actions.clamp(-INSIDE_BOUNDS, INSIDE_BOUNDS).atanh().unsqueeze(1)
        noise = (unsquashed - means) / log_deviations.exp()
        return torch.logsumexp(log_shares + squashed_log_density(unsquashed, noise, log_deviations), dim=-1)


def squashed_log_density(unsquashed: Tensor, noise: Tensor, log_deviations: Tensor) -> Tensor:
    """The log density of the action `tanh(unsquashed)` under a squashed Gaussian, as (...).

    Args:
        unsquashed: (..., action size), a draw from the Gaussian.
        noise: (..., action size), how many deviations that lies from its mean.
        log_deviations: (..., action size), the Gaussian's.
    """
    log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))  # log(1 - tanh²), stably
    return (-0.5 * noise.square() - log_deviations - log_slope - 0.5 * math.log(2 * math.pi)).sum(-1)
