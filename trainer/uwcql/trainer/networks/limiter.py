"""The last step of a policy that has stated limits on its actions. It works in the environment's units."""

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.stated_limits import AT_LEAST, AT_MOST, MAX_MOVE, action_limits, outer_bounds
from uwcql.trainer.networks.layers import leaky_clamp

# A move is shortened by this share of the numbers in its sum, which is more than float32 can round that sum by.
ROUNDING = 2.0**-22
# The slope of an action fades over this share of its range beyond a limit.
LEAK_SHARE = 0.1
_NO_LIMIT = 1e38


class Limiter(nn.Module):
    """If the action in force lies too far past a bound to come back in one move, the bound wins."""

    lows: Tensor
    highs: Tensor
    moves: Tensor
    leaks: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        lows, highs = outer_bounds(card).astype(np.float64)
        stated = {AT_LEAST: lows, AT_MOST: highs, MAX_MOVE: np.full(card.action_size, _NO_LIMIT)}
        for limit in action_limits(card):
            values, index = stated[limit.kind], limit.column - card.observation_size
            values[index] = (max if limit.kind == AT_LEAST else min)(values[index], limit.value)
        self.limits_moves = bool((stated[MAX_MOVE] < _NO_LIMIT).any())
        ranges = np.subtract(card.action_high, card.action_low)
        buffers = {
            "lows": -_rounded_down(-stated[AT_LEAST]),
            "highs": _rounded_down(stated[AT_MOST]),
            "moves": _rounded_down(stated[MAX_MOVE] * (1 - ROUNDING)),
            "leaks": np.minimum(stated[MAX_MOVE], LEAK_SHARE * np.where(ranges > 0, ranges, 1)).astype(np.float32),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(self, actions: Tensor, last_actions: Tensor | None = None, has_last: Tensor | None = None) -> Tensor:
        """The actions are (rows, size). A limit on moves needs the last, and `has_last` (rows, 1), 0 or more."""
        if self.limits_moves:
            assert last_actions is not None
            assert has_last is not None
            reach = (self.moves - ROUNDING * last_actions.abs()).relu()
            moved = leaky_clamp(actions, last_actions - reach, last_actions + reach, self.leaks)
            actions = torch.where(has_last > 0, moved, actions)
        return leaky_clamp(actions, self.lows, self.highs, self.leaks)


def _rounded_down(values: np.ndarray) -> np.ndarray:
    """The greatest float32 that is not above each value. The nearest to 0.1, for one, lies above it."""
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)
