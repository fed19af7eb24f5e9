"""The actor and the twin critics. Both work in normalised units (see `scales`)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

TWINS = 2


class Dense(nn.Module):
    """`members` independent linear layers on one axis: (members, rows, inputs) to (members, rows, outputs).

    The weights are float32, and the product runs in the precision of its input.
    """

    def __init__(self, members: int, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound, generator=generator))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound, generator=generator))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.to(inputs.dtype), inputs, self.weight.to(inputs.dtype))


class Actor(nn.Module):
    """A deterministic policy: (rows, observation) to (rows, action) within -1..1."""

    def __init__(self, observation_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.first = Dense(1, observation_size, width, generator)
        self.second = Dense(1, width, width, generator)
        self.output = Dense(1, width, action_size, generator)

    def forward(self, observations: Tensor) -> Tensor:
        hidden = self.second(self.first(observations.unsqueeze(0)).relu_()).relu_()
        actions: Tensor = self.output(hidden.float()).squeeze(0).tanh()
        return actions


class Critics(nn.Module):
    """Twin Q functions. Dropout follows each hidden layer, but serves only to measure their uncertainty.

    Observations and actions are (rows, size), or (twins, rows, size) to give each twin its own.
    The hidden layers run in the precision of the observations, and the output layer in float32.
    """

    def __init__(self, observation_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.first = Dense(TWINS, observation_size + action_size, width, generator)
        self.second = Dense(TWINS, width, width, generator)
        self.output = Dense(TWINS, width, 1, generator)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Q without dropout, (twins, rows)."""
        return self._value(_activate(self.second(_activate(self.first_products(observations, actions)))))

    def first_products(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The first layer before its normalisation, (twins, rows, width)."""
        inputs = torch.cat([observations, actions.to(observations.dtype)], dim=-1)
        products: Tensor = self.first(inputs.expand(TWINS, -1, -1))
        return products

    def with_variance(self, observations: Tensor, actions: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """Q and its dropout variance to first order, both (twins, rows) and detached.

        The variance is `rate / (1 - rate) * sum((h * dQ/dh)^2)` over the hidden units h:
        one more matrix product, where sampling would take a pass for each mask.
        """
        with torch.enable_grad():
            first = _activate(self.first_products(observations, actions)).detach().requires_grad_()
            second = _activate(self.second(first))
            values = self._value(second)
            slopes = torch.autograd.grad(values.sum(), (first, second))
        effects = [hidden.detach() * slope for hidden, slope in zip((first, second), slopes, strict=True)]
        first_norm, second_norm = (torch.linalg.vector_norm(effect, dim=-1).float() for effect in effects)
        return values.detach(), (first_norm.square() + second_norm.square()) * (rate / (1 - rate))

    def with_masks(self, first_products: Tensor, masks: Tensor) -> Tensor:
        """Q under each of the scaled dropout masks (2 layers, twins, samples, width), as (twins, rows, samples)."""
        samples, width = masks.shape[2:]
        first = _activate(first_products).unsqueeze(2) * masks[0].unsqueeze(1)
        second = _activate(self.second(first.flatten(1, 2))).view(TWINS, -1, samples, width)
        return self._value((second * masks[1].unsqueeze(1)).flatten(1, 2)).view(TWINS, -1, samples)

    def _value(self, hidden: Tensor) -> Tensor:
        # With a single output, this is several times faster than a matrix product, backwards too.
        return (hidden.float() * self.output.weight.mT).sum(-1) + self.output.bias.squeeze(-1)


def _activate(products: Tensor) -> Tensor:
    return functional.layer_norm(products, products.shape[-1:]).relu_()


def draw_masks(samples: int, width: int, rate: float, generator: torch.Generator) -> Tensor:
    """Dropout masks for `Critics.with_masks`, scaled to a mean of 1."""
    return (torch.rand(2, TWINS, samples, width, generator=generator) >= rate) / (1 - rate)
