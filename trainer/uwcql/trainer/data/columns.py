"""Which of a table's columns play which role."""

import difflib
import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from uwcql.protos.errors import UwcqlError

# The columns that a user gives for each role, as names or as patterns with `*`.
Columns = Mapping[str, str | Sequence[str]]
# The same, once `checked_columns` has made a list of each.
Given = Mapping[str, list[str]]

USUAL_NAMES = {
    "obs": ["obs", "obs_*"],
    "action": ["action", "action_*"],
    "reward": ["reward"],
    "episode": ["episode"],
    "step": ["step"],
    "time": [],
    "terminated": ["terminated"],
    "truncated": ["truncated"],
    "next_obs": [],  # each observation's name with `next_` before it
}
# Given like a role, but not one: it lists columns whose every value is real, however much it looks like a sentinel.
TRUSTED = "trusted"
# Nor is this one: it says in which order the clock's dates have the day, the month and the year.
DATES, DATE_ORDERS = "dates", ("dmy", "mdy", "ymd")
REQUIRED = ("obs", "action")
MEASURED = (*REQUIRED, "reward")
FLAGS = ("terminated", "truncated")
SINGLE = ("reward", "episode", "step", *FLAGS)
# Names that may stand for a role. Ignoring such a column could join episodes or hide falls, so the user is asked.
_AMBIGUOUS_NAMES = {
    "episode": r"(episode|ep|run|trial|traj|trajectory)[_-]?(id|index|idx|no|number)?|episodes",
    "terminated": r"(is[_-]?)?(dones?|terminals?|terminations?)",
    "truncated": r"(is[_-]?)?(timeouts?|truncations?)",
}


def checked_columns(columns: Columns) -> dict[str, list[str]]:
    """The user's columns as a list of names for each role, with the roles checked and in their usual spelling."""
    checked, known = {}, (*USUAL_NAMES, TRUSTED, DATES)
    for key, names in columns.items():
        role = re.sub(r"observations?", "obs", str(key).strip().lower().replace("-", "_"))
        role = role if role in known else role.removesuffix("s")
        if role not in known:
            raise UwcqlError(f"There is no column role {key!r}. The roles are {', '.join(known)}.")
        listed = [names] if isinstance(names, str) else names
        if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
            raise UwcqlError(f"The columns for {role} must be a name or a list of names, not {names!r}.")
        checked[role] = [name.strip() for name in listed if name.strip()]
    if (order := ",".join(checked.get(DATES, []))) and order.lower() not in DATE_ORDERS:
        raise UwcqlError(
            f"{DATES} is the order of day, month and year, so it is one of {', '.join(DATE_ORDERS)}, not {order!r}. "
            "To name the clock, say --column time=NAME."
        )
    return checked


def matching(header: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """The positions of the columns that match the patterns, in the order of the patterns.

    One pattern's columns keep the table's order, except that numbered ones are sorted by number.
    """
    names, found = [_key(name) for name in header], list[int]()
    for pattern in map(_key, patterns):
        matches = [index for index, name in enumerate(names) if name == pattern]
        matches = matches or [index for index, name in enumerate(names) if name and fnmatchcase(name, pattern)]
        found += _numbers_sorted(names, matches)
    return list(dict.fromkeys(found))


def positions_of(wanted: Sequence[str], header: Sequence[str]) -> list[int] | None:
    """The position in `header` of each wanted name, or None unless the two have exactly the same names."""
    key = str if sorted(wanted) == sorted(header) else _key  # a Dict's entries may differ by their case alone
    keys, names = [*map(key, wanted)], [*map(key, header)]
    return [*map(names.index, keys)] if sorted(keys) == sorted(names) else None


def _numbers_sorted(names: Sequence[str], columns: list[int]) -> list[int]:
    """`columns`, with those that differ only in a number sorted by it, so that `obs_10` follows `obs_9`."""
    families = [re.sub(r"\d+", "0", names[index]) for index in columns]
    by_number = sorted(
        zip(families, columns, strict=True), key=lambda each: [*map(int, re.findall(r"\d+", names[each[1]]))]
    )
    members = {family: iter([index for kind, index in by_number if kind == family]) for family in set(families)}
    return [next(members[family]) for family in families]


def _in_policy_order(header: Sequence[str], patterns: Sequence[str], columns: list[int]) -> list[int]:
    """`columns` in the order that the policy takes them.

    That is the order of `patterns` if they name every column in full. If any is a wildcard, it is the table's order.
    """
    names = [_key(name) for name in header]
    spelled_out = {spelling for index in columns for spelling in (names[index], glob.escape(names[index]))}
    return columns if spelled_out.issuperset(map(_key, patterns)) else _numbers_sorted(names, sorted(columns))


def _listing(header: Sequence[str]) -> str:
    return ", ".join(name for name in header[:30] if name)[:400] + ", ..." * (len(header) > 30)


def assign_roles(header: Sequence[str], given: Mapping[str, list[str]]) -> dict[str, list[int]]:
    """The positions of each role's columns. A role with no columns, or given an empty list of names, is left out."""
    listing = _listing(header)
    roles = {role: matching(header, given.get(role, usual)) for role, usual in USUAL_NAMES.items()}
    for role in REQUIRED:  # so that `obs=loop.*` may stand beside `action=loop.output`
        others = {_key(name) for other, names in given.items() if other != role and other in roles for name in names}
        others -= {*map(_key, given.get(role, ()))}
        roles[role] = [index for index in roles[role] if _key(header[index]) not in others]
    for role in USUAL_NAMES:
        if absent := [pattern for pattern in given.get(role, ()) if not matching(header, [pattern])]:
            raise UwcqlError(f"it has no column {absent[0]!r}, for {role}. Its columns are {listing}.")
        if role in REQUIRED and not roles[role]:
            raise UwcqlError(
                f"it has no column for {role}. Name it with --column {role}=NAME. Its columns are {listing}."
            )
    if "next_obs" not in given:
        roles["next_obs"] = _next_observations(header, roles["obs"])
    else:
        roles["next_obs"] = _paired(header, roles["obs"], roles["next_obs"])
    used = Counter(index for indices in roles.values() for index in indices)
    for name, times in Counter(_key(header[index]) for index in used.elements()).items():
        if times > 1:
            raise UwcqlError(f"the column {name} comes twice, or has two roles.")
    for role in SINGLE:
        if len(roles[role]) > 1:
            raise UwcqlError(
                f"{role} is one column, but {', '.join(header[index] for index in roles[role])} all match."
            )
    if len(roles["time"]) > 2:
        matches = ", ".join(header[index] for index in roles["time"])
        raise UwcqlError(f"time is one column, or a date and a time of day, but {matches} all match.")
    if roles["next_obs"] and len(roles["next_obs"]) != len(roles["obs"]):
        raise UwcqlError(f"it has {len(roles['obs'])} columns for obs, and {len(roles['next_obs'])} for next_obs.")
    # Reorder only after pairing, because next observations that names do not pair are paired in the order given.
    successors = dict(zip(roles["obs"], roles["next_obs"], strict=False))
    for role in ("obs", "action"):
        roles[role] = _in_policy_order(header, given.get(role, USUAL_NAMES[role]), roles[role])
    roles["next_obs"] = [successors[index] for index in roles["obs"] if successors]

    unused = [name.strip() for index, name in enumerate(header) if index not in used and name.strip()]
    for role, pattern in _AMBIGUOUS_NAMES.items():
        ambiguous = [name for name in unused if re.fullmatch(pattern, _key(name))]
        if ambiguous and not roles[role] and role not in given:
            raise UwcqlError(
                f"it has a column {ambiguous[0]} but none for {role}. "
                f"If that is it, say --column {role}={ambiguous[0]}; if not, --column {role}=."
            )
    return {role: indices for role, indices in roles.items() if indices}


def formula_columns(header: Sequence[str], roles: Mapping[str, list[int]], names: Sequence[str]) -> dict[str, int]:
    """The position of each of a reward formula's `names` that is no observation, action or next observation."""
    keys, found = [*map(_key, header)], {}
    held = {keys[index] for role in (*REQUIRED, "next_obs") for index in roles.get(role, [])}
    for name in (name for name in names if _key(name) not in held):
        if keys.count(key := _key(name)) > 1:
            raise UwcqlError(f"the column {name} comes twice.")
        if key in keys:
            found[name] = keys.index(key)
        elif key not in (f"next_{keys[index]}" for index in roles["obs"]):
            nearest = difflib.get_close_matches(key, keys, n=1)
            hint = f"Did you mean `{header[keys.index(nearest[0])].strip()}`? " if nearest else ""
            raise UwcqlError(
                f"it has no column {name!r}, which the reward formula uses. {hint}Its columns are {_listing(header)}."
            )
    return found


def _next_observations(header: Sequence[str], observations: list[int]) -> list[int]:
    """The position of `next_NAME` for each observation, or an empty list if the table has none of them."""
    places = {_key(name): index for index, name in enumerate(header)}
    wanted = [f"next_{_key(header[index])}" for index in observations]
    if (missing := [name for name in wanted if name not in places]) and len(missing) < len(wanted):
        raise UwcqlError(f"it has some next observations, but no column {missing[0]}.")
    return [] if missing else [places[name] for name in wanted]


def _paired(header: Sequence[str], observations: list[int], following: list[int]) -> list[int]:
    """The next-observation columns `following`, in the order of the observations whose names theirs contain.

    If the names do not pair them all, their order is kept.
    """
    names = [_key(name) for name in header]
    by_length = sorted(following, key=lambda index: len(names[index]))
    paired = [next((index for index in by_length if names[seen] in names[index]), -1) for seen in observations]
    return paired if sorted(paired) == sorted(following) else following


def _key(name: str) -> str:
    """A name in the form in which names are compared: `Obs 0` becomes `obs_0`."""
    return "_".join(name.lower().split())
