"""`--limit` and `--max-move`: from what a user types to the limits of a model card."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uwcql.protos.card import action_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Limit, ModelCard
from uwcql.protos.stated_limits import AT_LEAST, AT_MOST, MAX_MOVE, limit_text
from uwcql.trainer.data.columns import matching
from uwcql.trainer.data.sources import listed

MAX_LIMITS, MAX_LETTERS = 1000, 500
_KINDS = {"<=": AT_MOST, "<": AT_MOST, "≤": AT_MOST, ">=": AT_LEAST, ">": AT_LEAST, "≥": AT_LEAST}
_MIRRORED = {AT_MOST: AT_LEAST, AT_LEAST: AT_MOST}
_NUMBER, _SIGN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", "|".join(_KINDS)
_LIMIT = re.compile(rf"(?:({_NUMBER})\s*({_SIGN}))?\s*(`[^`]+`|[^<>=≤≥`]+?)\s*(?:({_SIGN})\s*({_NUMBER}))?")


def parse_limit(text: str) -> list[Limit]:
    """The one or two bounds of such a text as `level<=5` or `0<=level<=5`. They have no column yet."""
    found = _LIMIT.fullmatch(text.strip()) if len(text) <= MAX_LETTERS else None
    before, sign_before, name, sign, after = found.groups() if found else [None] * 5
    bounds = [(_MIRRORED[_KINDS[sign_before]], float(before))] if before and sign_before else []
    bounds += [(_KINDS[sign], float(after))] if sign and after else []
    if not (name and bounds and all(math.isfinite(value) for _, value in bounds)):
        raise UwcqlError(
            f"A limit is 'NAME<=X', 'NAME>=X' or 'X<=NAME<=Y', with numbers such as 2.5, not {text[:MAX_LETTERS]!r}."
            + " In a shell, put it in quotes." * (not re.search(_SIGN, text))
        )
    return [Limit(name=name, kind=kind, value=value) for kind, value in bounds]


def card_limits(card: ModelCard, limits: Sequence[str], max_moves: Mapping[str, float]) -> list[Limit]:
    """The limits for each column that they name. Of two of one kind on a column, the tighter is kept."""
    stated = [limit for text in limits for limit in parse_limit(text)]
    stated += [Limit(name=name, kind=MAX_MOVE, value=value) for name, value in max_moves.items()]
    loosest_first = sorted(stated, key=lambda limit: limit.value if limit.kind == AT_LEAST else -limit.value)
    placed = {(limit.column, limit.kind): limit for each in loosest_first for limit in _placed(each, card)}
    for (column, kind), limit in placed.items():
        if kind == AT_LEAST and (top := placed.get((column, AT_MOST))) and top.value < limit.value:
            raise UwcqlError(f"Nothing keeps to both {limit_text(limit)} and {limit_text(top)}.")
        if kind != MAX_MOVE and (index := column - card.observation_size) >= 0:
            low, high = card.action_low[index], card.action_high[index]
            if limit.value > high if kind == AT_LEAST else limit.value < low:
                raise UwcqlError(
                    f"The action {limit.name} ranges from {low:g} to {high:g}, so nothing shows how to keep to "
                    f"{limit_text(limit)}. Check the limit's units."
                )
    return [placed[key] for key in sorted(placed)]


def stated_settings(card: ModelCard) -> dict[str, object]:
    """The settings that give a card's limits again."""
    bounds = [f"`{each.name}`{each.kind}{each.value!r}" for each in card.limits if each.kind != MAX_MOVE]
    moves = {each.name: each.value for each in card.limits if each.kind == MAX_MOVE}
    return {name: stated for name, stated in (("limits", bounds), ("max_moves", moves)) if stated}


def with_limits_added(given: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """The settings `more` over `given`, but with the limits of both. A new limit must not silently lift an old one."""
    both = {**given, **more}
    if given.get("limits") and more.get("limits"):
        both["limits"] = [*listed(given["limits"]), *listed(more["limits"])]
    if isinstance(old := given.get("max_moves"), Mapping) and isinstance(new := more.get("max_moves"), Mapping):
        both["max_moves"] = {**old, **new}
    return both


def _placed(limit: Limit, card: ModelCard) -> Iterator[Limit]:
    """`limit`, once for each column that its name or pattern matches."""
    names, first = [*card.observation_names, *action_names(card)], card.observation_size * (limit.kind == MAX_MOVE)
    name = limit.name.strip().strip("`")
    columns = [names.index(name, first) - first] if name in names[first:] else matching(names[first:], [name])
    if not columns:
        what = "action" if first else "observation or action"
        raise UwcqlError(f"There is no {what} named {name!r} to limit. There are: {', '.join(names[first:][:50])}.")
    for column in columns:
        yield Limit(name=names[first + column], column=first + column, kind=limit.kind, value=limit.value)
