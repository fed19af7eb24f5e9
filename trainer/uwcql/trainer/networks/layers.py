"""The one kind of layer that every network is made of."""

import copy
import math
from typing import Self

import torch
from torch import Tensor, nn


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
