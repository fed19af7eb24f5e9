"""The limits that an engineer stated for a policy's observations and actions, as its card holds them."""

from collections.abc import Sequence
from typing import Any

from uwcql.protos.policy_pb2 import Limit, ModelCard

AT_MOST, AT_LEAST, MAX_MOVE = "<=", ">=", "move<="


def observation_limits(card: ModelCard) -> list[Limit]:
    return [limit for limit in card.limits if limit.column < card.observation_size]


def action_limits(card: ModelCard) -> list[Limit]:
    return [limit for limit in card.limits if limit.column >= card.observation_size]


def limit_text(limit: Limit) -> str:
    return f"{limit.name}{limit.kind}{limit.value:.15g}"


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
