"""The limits that an engineer stated for a policy's observations and actions, as its card holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uwcql.protos.policy_pb2 import Limit, ModelCard
from uwcql.protos.tensors import Floats

AT_MOST, AT_LEAST, MAX_MOVE = "<=", ">=", "move<="


def observation_limits(card: ModelCard) -> list[Limit]:
    return [limit for limit in card.limits if limit.column < card.observation_size]


def action_limits(card: ModelCard) -> list[Limit]:
    return [limit for limit in card.limits if limit.column >= card.observation_size]


def outer_bounds(card: ModelCard) -> Floats:
    """The least and the greatest action that a policy can give, as (2, action size).

    One whose moves are limited comes back gradually from an action in force that lies outside its range. If that lies
    further out than the range is wide, it is taken for a mistake.
    """
    bounds = np.array([card.action_low, card.action_high], np.float32)
    limited = [limit.column - card.observation_size for limit in card.limits if limit.kind == MAX_MOVE]
    bounds[:, limited] += bounds[:, limited] - bounds[::-1, limited]
    return bounds


def limit_text(limit: Limit) -> str:
    return f"{limit.name}{' ' * (limit.kind == MAX_MOVE)}{limit.kind}{limit.value:.15g}"


def excess(limit: Limit, observations: Any) -> Any:
    """How far each of `observations` (..., size), an array or a tensor, lies past `limit`. Within it, 0 or less."""
    difference = observations[..., limit.column] - limit.value
    return difference if limit.kind == AT_MOST else -difference


def shares_past(limits: Sequence[Limit], observations: Any, weights: Any) -> dict[str, float]:
    """For each limit's text, the share of `observations` (..., size) that lie past it, by their `weights` (...)."""
    return {
        limit_text(limit): float(((excess(limit, observations) > 0) * weights).sum() / weights.sum())
        for limit in limits
    }
