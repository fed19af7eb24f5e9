"""Arrays with a row for each step and the episodes end to end: D4RL's layout, and what most readers produce."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.tensors import Flags, Floats, as_floats
from uwcql.trainer.data.dataset import ROUNDING, Dataset, check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.reading import Reading

logger = logging.getLogger(__name__)

REQUIRED = ("observations", "actions")
# d3rlpy marks every episode's end as `episode_terminals`, where D4RL marks the time limits as `timeouts`.
OPTIONAL = ("rewards", "terminals", "next_observations", "timeouts", "episode_terminals")
OTHER_NAMES = {
    **{"obs": "observations", "action": "actions", "reward": "rewards", "next_obs": "next_observations"},
    **dict.fromkeys(("terminated", "terminations"), "terminals"),
    **dict.fromkeys(("truncated", "truncations"), "timeouts"),
}
# Actions are discrete if they are whole numbers with at most this many values, each taken this often on average.
DISCRETE_VALUES, DISCRETE_REPEATS = 10, 3


def find_arrays(keys: Iterable[str]) -> dict[str, str]:
    """Map our name for each array to its key among `keys`. Raises if a required one is missing, or one comes twice."""
    keys, found = list(keys), dict[str, str]()
    for key in keys:
        name = OTHER_NAMES.get(key.lower(), key.lower())
        if name in (*REQUIRED, *OPTIONAL) and found.setdefault(name, key) != key:
            raise UwcqlError(f"it has two arrays for {name}: {found[name]} and {key}.")
    if missing := [name for name in REQUIRED if name not in found]:
        raise UwcqlError(f"it lacks the arrays {', '.join(missing)}; it has {', '.join(keys[:20]) or 'none'}.")
    return found


def check_layout(stored: Mapping[str, Any]) -> None:
    """Raise unless the arrays hold numbers, fit each other and are within the size limit.

    It needs only shapes and types, so a file's arrays can be checked before they are read.
    """
    for name in (name for name in (*REQUIRED, *OPTIONAL) if name in stored):
        array = stored[name]
        if not getattr(array, "shape", None) or array.dtype.kind not in "biuf" or not array.size:
            raise UwcqlError(f"{name} is empty or is not an array of numbers.")
        if len(array) != len(stored["observations"]):
            raise UwcqlError(f"{name} has {len(array)} rows, but observations has {len(stored['observations'])}.")
        if array.ndim > 2:
            raise UwcqlError(f"{name} has shape {array.shape}. uwcql needs one row of numbers a step, not images.")
        if name.endswith("observations") and array.size != stored["observations"].size:
            raise UwcqlError(f"{name} has shape {array.shape}, but observations has {stored['observations'].shape}.")
    check_size(stored["observations"].size + stored["actions"].size)


def read_mapping(arrays: Mapping[str, Any], name: str, reading: Reading) -> Log:
    """Read a dict of arrays, which it leaves unchanged, or an open `.npz` file."""
    found = {}
    for ours, key in find_arrays(map(str, arrays)).items():
        try:
            found[ours] = np.asarray(arrays[key])
        except ValueError as error:
            raise UwcqlError(
                f"{key} is not an array of numbers with rows of equal length: {first_line(error)}"
            ) from None
    if "next_observations" in found:
        found["next_observations"] = found["next_observations"].copy()
    return from_arrays(found, name, reading)


def from_arrays(stored: Mapping[str, np.ndarray], name: str, reading: Reading, **details: Any) -> Log:
    """Check the arrays, split them into episodes, and mark the steps that can be trained on.

    `details` are further fields of the `Dataset`. The array `next_observations` may be changed in place.
    NaN and infinity both become NaN, which marks a hole.
    """
    check_layout(stored)
    if not reading.continuous:
        _check_continuous(stored["actions"])
    arrays: dict[str, Any] = {key: _convert(key, array) for key, array in stored.items()}
    observations = arrays["observations"]
    terminals = arrays.setdefault("terminals", np.zeros(len(observations), bool))
    rewards = arrays.setdefault("rewards", np.zeros(len(observations), np.float32))
    ends = _episode_ends(arrays, reading.env_id or "")
    last_rows = np.flatnonzero(ends)
    first_rows = np.concatenate([[0], last_rows[:-1] + 1])
    following_rows = np.minimum(last_rows + 1, len(ends) - 1)

    # A step at a time limit is usable only if the file has its real successor. A terminal step needs none.
    if "next_observations" in arrays:
        next_observations = arrays["next_observations"]
        # Files made by shifting `observations` up a row put the next episode's start here.
        after, following = next_observations[last_rows], observations[following_rows]
        unknown = ((after == following) | (np.isnan(after) & np.isnan(following))).all(axis=1)
        unknown_successors = last_rows[unknown & (following_rows > last_rows)]
    else:
        next_observations = np.roll(observations, -1, axis=0)
        unknown_successors = last_rows
    next_observations[unknown_successors] = observations[unknown_successors]
    usable = np.ones_like(ends)
    usable[unknown_successors] = terminals[unknown_successors]
    if not usable.any():
        raise UwcqlError("no step in it has a known next observation.")

    rows = Dataset(
        name=name,
        observations=observations,
        actions=arrays["actions"],
        rewards=rewards,
        next_observations=next_observations,
        terminals=terminals,
        episode_lengths=last_rows + 1 - first_rows,
        episode_returns=np.add.reduceat(np.nan_to_num(rewards), first_rows, dtype=np.float64),
        has_rewards="rewards" in stored,
        **details,
    )
    return Log(rows, usable)


def _check_continuous(actions: np.ndarray) -> None:
    sample = actions.reshape(len(actions), -1)[:: max(1, len(actions) // 100_000)]
    known = np.isfinite(sample)
    if actions.dtype.kind == "f" and (known & (sample != sample.round())).any():
        return
    values = max(len(np.unique(column[rows])) for column, rows in zip(sample.T, known.T, strict=True))
    is_typical = actions.dtype.kind != "f" or len(sample) >= DISCRETE_REPEATS * values
    if 1 < values <= DISCRETE_VALUES and is_typical:
        raise UwcqlError(
            f"its actions take only {values} whole values, so they look discrete. uwcql needs continuous actions. "
            "If any value in between could be applied too, pass --continuous."
        )


def _convert(name: str, stored: np.ndarray) -> Floats | Flags:
    is_table = name.endswith(("observations", "actions"))
    if not is_table and stored.size != len(stored):
        raise UwcqlError(f"{name} has shape {stored.shape}, but must have one value a step.")
    shape = (len(stored), -1) if is_table else (-1,)
    exact = stored.reshape(shape)
    if np.isinf(exact).any() and (is_table or name == "rewards"):
        exact = np.where(np.isinf(exact), np.nan, exact)
    values = as_floats(exact, name)
    if name == "observations" and exact.dtype.itemsize > values.dtype.itemsize:
        check_precision(exact, range(exact.shape[1]))
    if is_table or name == "rewards":
        return values
    if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
        raise UwcqlError(f"{name} has {values[odd[0]]} at row {odd[0]}, where only 0 or 1 can stand.")
    return values.astype(bool)


def check_precision(observations: np.ndarray, columns: Sequence[object]) -> None:
    """Raise if float32, which policies take, would erase a signal that rides on a large offset, like a timestamp."""
    low, high = np.fmin.reduce(observations), np.fmax.reduce(observations)  # these skip NaN
    offset, spread = np.abs(low), high - low
    # An offset or a spread below these limits means a constant with a simulator's rounding errors, and is allowed.
    if (lost := np.flatnonzero((offset > 10) & (spread > 1e-12 * offset) & (spread < 4 * ROUNDING * offset))).size:
        raise UwcqlError(
            f"column {columns[lost[0]]} of observations varies by only {spread[lost[0]]:.3g} around "
            f"{offset[lost[0]]:.3g}, which float32 cannot hold. "
            "Subtract that offset, here and when you call the policy."
        )


def _episode_ends(arrays: dict[str, Any], env_id: str) -> Flags:
    ends: Flags = arrays["terminals"].copy()
    ends[-1] = True  # the last row ends an episode, since files are cut at a row count
    if marks := [arrays[name] for name in ("timeouts", "episode_terminals") if name in arrays]:
        ends |= np.any(marks, axis=0)
        return ends

    if "next_observations" in arrays:
        after, following = arrays["next_observations"][:-1], arrays["observations"][1:]
        jumps = ((after < following) | (after > following)).any(axis=1)  # NaN is neither
        if 0 < jumps.sum() < len(jumps) / 2:  # more than that means shuffled rows, not episodes
            ends[:-1] |= jumps
            return ends
    spec = gym.registry.get(env_id)
    if spec and (limit := spec.max_episode_steps):
        start = 0
        for end in np.flatnonzero(ends).tolist():
            ends[start + limit - 1 : end : limit] = True
            start = end + 1
    else:
        logger.warning(
            "The data marks no time limits and has no known environment: episodes end only at its terminals."
        )
    return ends
