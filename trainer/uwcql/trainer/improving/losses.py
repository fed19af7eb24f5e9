"""The terms of learning from imagined steps, as pure functions."""

import torch
from torch import Tensor

# A limit starts to cost this many deviations before it is reached, and then at this rate for each deviation.
LIMIT_MARGIN, LIMIT_RATE = 0.1, 0.3


def trust(doubts: Tensor, beyond: Tensor, doubt_rate: float, fence_rate: float) -> Tensor:
    """How much each imagined step counts, from 0 to 1. See `Assessment`."""
    return torch.exp(-doubt_rate * (doubts - 1).relu() - fence_rate * beyond)


def within_limits(excesses: Tensor) -> Tensor:
    """From how far a step lies past each limit (..., limits), in deviations, to the share of it that goes on (...)."""
    return torch.exp(-LIMIT_RATE * (excesses + LIMIT_MARGIN).relu().sum(-1))


def ended(rewards: Tensor, going_on: Tensor, kept: Tensor, value: float) -> tuple[Tensor, Tensor]:
    """The rewards and the shares that go on, if all but `kept` of each step ends at once and is worth `value`.

    So a penalty needs no weight in the rewards' units, and cannot grow without bound.
    """
    return kept * rewards + (1 - kept) * value, kept * going_on


def lambda_returns(rewards: Tensor, discounts: Tensor, next_values: Tensor, decay: float) -> Tensor:
    """`G = r + discount * ((1 - decay) * V' + decay * G')`, which ends in the last value. All are (steps, lanes)."""
    direct, carried = (rewards + (1 - decay) * discounts * next_values).unbind(), (decay * discounts).unbind()
    returns = [next_values[-1]]
    for step in reversed(range(len(direct))):
        returns.append(torch.addcmul(direct[step], carried[step], returns[-1]))
    return torch.stack(returns[:0:-1])


def clipped_slopes(slopes: Tensor, limit: float) -> Tensor:
    """`slopes` (rows, size), with no row longer than `limit` times the mean. An impact's would swamp all others."""
    slopes = slopes.nan_to_num(0, 0, 0)
    lengths = torch.linalg.vector_norm(slopes, dim=1, keepdim=True)
    clipped: Tensor = slopes * (limit * lengths.mean() / (lengths + 1e-30)).clamp(max=1)
    return clipped


def tied_ascent_loss(actions: Tensor, slopes: Tensor, cloned_actions: Tensor, ties: Tensor) -> Tensor:
    """The mean of `tie * mean((a - cloned)²) - slope · a`, so a departure from the clone must pay for itself.

    Args:
        actions: (rows, action size), the policy's.
        slopes: (rows, action size), of the return by the action.
        cloned_actions: (rows, action size).
        ties: (rows,), in the units of the return.
    """
    return (ties * (actions - cloned_actions).square().mean(1) - (slopes * actions).sum(1)).mean()
