"""The one kind of layer that every network is made of."""

import copy
import math
from typing import Self

import torch
from torch import Tensor, nn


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

    def member(self, index: int) -> Self:
        """A copy of one member, as a layer of its own that is not trained."""
        layer = copy.deepcopy(self)
        layer.weight, layer.bias = (nn.Parameter(part[index, None].clone()) for part in (self.weight, self.bias))
        return layer.requires_grad_(False)
