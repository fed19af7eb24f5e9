"""The one kind of layer that every network is made of, and a plain stack of them."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


def leaky_clamp(values: Tensor, low: Tensor | float, high: Tensor | float, leaks: Tensor) -> Tensor:
    """`clamp`, with a slope that fades over `leaks` beyond a bound. Without one, nothing would lead back from there."""
    clamped = values.clamp(low, high)  # type: ignore[arg-type]  # the bounds are both tensors, or both numbers
    if not values.requires_grad:
        return clamped
    beyond = functional.softsign((values - clamped) / leaks) * leaks
    return clamped + (beyond - beyond.detach())


class Dense(nn.Module):
    """`members` independent linear layers on one axis: (members, rows, inputs) to (members, rows, outputs).

    A layer of one member also takes (rows, inputs). The weights are float32, and the product runs in the precision of
    its input. Without a generator the weights start at 0, for the caller to fill.
    """

    def __init__(self, members: int, inputs: int, outputs: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        weight, bias = torch.zeros(members, inputs, outputs), torch.zeros(members, 1, outputs)
        if generator:
            bound = 1 / math.sqrt(inputs)
            weight.uniform_(-bound, bound, generator=generator)
            bias.uniform_(-bound, bound, generator=generator)
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        bias, weight = self.bias.to(inputs.dtype), self.weight.to(inputs.dtype)
        if inputs.ndim == 2:
            return torch.addmm(bias.view(-1), inputs, weight.squeeze(0))
        return torch.baddbmm(bias, inputs, weight)

    def member(self, index: int) -> Self:
        """A copy of one member, as a layer of its own that is not trained."""
        layer = copy.deepcopy(self)
        layer.weight, layer.bias = (nn.Parameter(part[index, None].clone()) for part in (self.weight, self.bias))
        return layer.requires_grad_(False)


class Smooth(nn.Module):
    """`members` networks with SiLU between their layers, so that their slopes are worth following.

    The layers run in the precision of the input, and the output is float32.
    """

    def __init__(self, sizes: Sequence[int], generator: torch.Generator | None = None, members: int = 1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(members, *pair, generator) for pair in pairwise(sizes))

    @classmethod
    def joined(cls, stored: Sequence[dict[str, Tensor]], precision: torch.dtype) -> Self:
        """The networks whose `state_dict`s these are, as the members of one that is not trained."""
        weights = [stored[0][f"layers.{depth}.weight"] for depth in range(len(stored[0]) // 2)]
        network = cls([weights[0].shape[1], *(weight.shape[2] for weight in weights)], members=len(stored))
        network.load_state_dict({name: torch.cat([each[name] for each in stored]) for name in stored[0]})
        return network.to(precision).requires_grad_(False)

    def forward(self, values: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            values = layer(functional.silu(values) if depth else values)
        return values.float()
