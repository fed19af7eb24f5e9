"""The rows that one update learns from."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Transitions in normalised units (see `Scales`). A row may span several logged steps.

    Attributes:
        observations: (rows, state size), the states before the row's first step.
        actions: (rows, action size), of that step, within -1..1.
        rewards: (rows,), the discounted sum over the row's steps.
        next_observations: (rows, state size), the states after its last step.
        discounts: (rows,), what the value of that observation counts for, which is 0 after a terminal.
        openings: (rows,), 1 at an episode's first step, falling to 0 over the first `opening_share` of it.
    """

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    discounts: Tensor
    openings: Tensor
