"""The critics, and the variance of their values. They work in normalised units (see `scales`)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.networks.layers import Dense

# A pass over more hidden values than this is split, so that each part stays in the CPU's cache.
CACHED_VALUES = 2**20


class Critics(nn.Module):
    """`members` Q networks, run as one. Dropout follows each hidden layer, but serves only to measure uncertainty.

    Observations and actions are (rows, size), or (members, rows, size) to give each critic its own.
    The hidden layers run in the precision of the observations, and the output layer in float32.
    """

    def __init__(self, members: int, inputs: int, width: int, layer_norm: bool, generator: torch.Generator) -> None:
        super().__init__()
        self.members, self.width, self.layer_norm = members, width, layer_norm
        self.first = Dense(members, inputs, width, generator)
        self.second = Dense(members, width, width, generator)
        self.output = Dense(members, width, 1, generator)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Q without dropout, (members, rows)."""
        return self._value(self._activate(self.second(self._activate(self.first_products(observations, actions)))))

    def first_products(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The first layer before its activation, (members, rows, width)."""
        inputs = torch.cat([observations, actions.to(observations.dtype)], dim=-1)
        products: Tensor = self.first(inputs.expand(self.members, -1, -1))
        return products

    def of_samples(self, observations: Tensor, samples: Tensor) -> Tensor:
        """Q of several actions (rows, count, size) for each observation, as (members, rows, count)."""
        count = samples.shape[1]
        values = [
            self(states.unsqueeze(1).expand(-1, count, -1).flatten(0, 1), actions.flatten(0, 1))
            for states, actions in self._parts(count, observations, samples)
        ]
        return torch.cat(values, dim=1).view(self.members, -1, count)

    def with_variance(self, observations: Tensor, actions: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """Q and its dropout variance to first order, both (members, rows) and detached.

        The variance is `rate / (1 - rate) * sum((h * dQ/dh)^2)` over the hidden units h:
        one more matrix product, where sampling would take a pass for each mask.
        """
        with torch.enable_grad():
            first = self._activate(self.first_products(observations, actions)).detach().requires_grad_()
            second = self._activate(self.second(first))
            values = self._value(second)
            slopes = torch.autograd.grad(values.sum(), (first, second))
        effects = [hidden.detach() * slope for hidden, slope in zip((first, second), slopes, strict=True)]
        first_norm, second_norm = (torch.linalg.vector_norm(effect, dim=-1).float() for effect in effects)
        return values.detach(), (first_norm.square() + second_norm.square()) * (rate / (1 - rate))

    def sampled_variance(self, observations: Tensor, actions: Tensor, masks: Tensor) -> Tensor:
        """The population variance of Q under `masks`, (members, rows)."""
        parts = self._parts(masks.shape[2], observations, actions)
        values = torch.cat([self.with_masks(self.first_products(*part), masks) for part in parts], dim=1)
        return values.var(-1, correction=0)

    def with_masks(self, first_products: Tensor, masks: Tensor) -> Tensor:
        """Q under each dropout mask (see `draw_masks`), as (members, rows, samples)."""
        samples = masks.shape[2]
        # The masks' scale is applied in float32, since bfloat16 would round every unit the same way.
        first = (self._activate(first_products.clone()).unsqueeze(2) * masks[0].unsqueeze(1)).to(first_products.dtype)
        second = self._activate(self.second(first.flatten(1, 2))).view(self.members, -1, samples, self.width)
        # With fixed masks, their product with the output weights is a constant of the exported graph.
        return (second * (masks[1] * self.output.weight.mT).unsqueeze(1)).sum(-1) + self.output.bias

    def draw_masks(self, samples: int, rate: float, generator: torch.Generator) -> Tensor:
        """Dropout masks (2 layers, members, samples, width), scaled to a mean of 1."""
        draws = self.output.bias.new_empty(2, self.members, samples, self.width).uniform_(generator=generator)
        return (draws >= rate) / (1 - rate)

    def _parts(self, passes_per_row: int, observations: Tensor, actions: Tensor) -> list[tuple[Tensor, Tensor]]:
        rows = len(observations)
        if observations.is_cpu:
            rows = max(1, CACHED_VALUES // (self.members * self.width * passes_per_row))
        return list(zip(observations.split(rows), actions.split(rows), strict=True))

    def _activate(self, products: Tensor) -> Tensor:
        """A hidden layer's outputs, from its products. It may overwrite `products`."""
        return (functional.layer_norm(products, (self.width,)) if self.layer_norm else products).relu_()

    def _value(self, hidden: Tensor) -> Tensor:
        # With a single output, this is several times faster than a matrix product, backwards too.
        return (hidden.float() * self.output.weight.mT).sum(-1) + self.output.bias.squeeze(-1)
