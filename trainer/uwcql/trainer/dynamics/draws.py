"""Drawing a log's steps by their weights."""

import torch
from torch import Tensor


class Draws:
    """Draws rows in proportion to `weights` (rows,), on the device that those are on."""

    def __init__(self, weights: Tensor) -> None:
        totals = weights.double().cumsum(0)
        self._shares = totals[:-1] / totals[-1]

    def __call__(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.searchsorted(self._shares, self._shares.new_empty(count).uniform_(generator=generator), right=True)
