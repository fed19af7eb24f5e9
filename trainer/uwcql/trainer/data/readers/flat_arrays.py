"""Arrays with a row for each step and the episodes end to end: D4RL's layout, and what most readers produce."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags, Floats, as_floats
from uwcql.trainer.data.dataset import ROUNDING, Dataset, check_size
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.episode_ends import EpisodeEnds
from uwcql.trainer.data.readers.interleaving import check_in_order
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.reductions import extremes

REQUIRED = ("observations", "actions")
# d3rlpy marks every episode's end as `episode_terminals`, where D4RL marks the time limits as `timeouts`.
OPTIONAL = ("rewards", "terminals", "next_observations", "timeouts", "episode_terminals")
VALUES = (*REQUIRED, "rewards", "next_observations")
# Actions are discrete if they are whole numbers with at most this many values, each taken this often on average.
DISCRETE_VALUES, DISCRETE_REPEATS = 10, 3


def is_wide(name: str) -> bool:
    """Whether the array of that name has a row of numbers for each step, and not just one."""
    return name.endswith(("observations", "actions"))


def check_layout(stored: Mapping[str, Any], step_axes: int = 1) -> None:
    """Raise unless the arrays hold numbers, fit each other and are within the size limit.

    It needs only shapes and types, so a file's arrays can be checked before they are read.
    """
    for name in dict.fromkeys([*REQUIRED, *stored]):
        array = stored[name]
        if not getattr(array, "shape", None) or array.dtype.kind not in "biuf" or not array.size:
            raise UwcqlError(f"{name} is empty or is not an array of numbers.")
        if len(array) != len(stored["observations"]):
            raise UwcqlError(f"{name} has {len(array)} rows, but observations has {len(stored['observations'])}.")
        if array.ndim > step_axes + 1:
            raise UwcqlError(f"{name} has shape {array.shape}. uwcql needs one row of numbers a step, not images.")
        if name.endswith("observations") and array.size != stored["observations"].size:
            raise UwcqlError(f"{name} has shape {array.shape}, but observations has {stored['observations'].shape}.")
        if not is_wide(name) and math.prod(array.shape[step_axes:]) > 1:
            raise UwcqlError(f"{name} has shape {array.shape}, but must have one value a step.")
    check_size(stored["observations"].size + stored["actions"].size)


def from_arrays(
    stored: Mapping[str, np.ndarray], name: str, reading: Reading, is_placed: bool = False, **details: Any
) -> Log:
    """Check the arrays, split them into episodes, and mark the steps that can be trained on.

    `is_placed` says that ids, counts or a clock gave the rows their order and their episodes.
    `details` are further fields of the `Dataset`. The array `next_observations` may be changed in place.
    NaN and infinity both become NaN, which marks a hole. Every row is kept, in its order.
    """
    check_layout(stored)
    if not reading.continuous:
        check_continuous(stored["actions"])
    arrays: dict[str, Any] = {key: _convert(key, array) for key, array in stored.items()}
    observations = arrays["observations"]
    arrays.setdefault("terminals", np.zeros(len(observations), bool))
    rewards = arrays.setdefault("rewards", np.zeros(len(observations), np.float32))
    doubts = check_in_order(arrays) if reading.repairs else []
    # A real first step may earn nothing too, so only next observations can overrule what placed it.
    may_autoreset = not details.get("period") and (not is_placed or "next_observations" in arrays)
    found = EpisodeEnds(arrays, reading, may_autoreset)
    ends, terminals = found.ends, found.terminals
    episodes = Episodes.ending_at(ends)
    last_rows = episodes.last_rows
    following_rows = np.minimum(last_rows + 1, len(ends) - 1)

    # A step at a time limit is usable only if the file has its real successor. A terminal step needs none.
    if "next_observations" in arrays:
        next_observations = arrays["next_observations"]
        # Files made by shifting `observations` up a row put the next episode's start here.
        after, following = next_observations[last_rows], observations[following_rows]
        unknown = ((after == following) | (np.isnan(after) & np.isnan(following))).all(axis=1)
        unknown_successors = np.union1d(last_rows[unknown & (following_rows > last_rows)], found.false_rows)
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
        episode_lengths=episodes.lengths,
        episode_returns=episodes.sums(np.nan_to_num(rewards)),
        has_rewards="rewards" in stored,
        **details,
    )
    return Log(rows, usable, notes=(*(() if is_placed else doubts), *found.notes))


def check_continuous(actions: np.ndarray) -> None:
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
    if name not in VALUES:
        return as_flags(name, stored.ravel())
    exact = stored.reshape((len(stored), -1) if is_wide(name) else -1)
    values = as_floats(exact := with_holes(exact), name)
    if name == "observations" and exact.dtype.itemsize > values.dtype.itemsize:
        check_precision(exact, range(exact.shape[-1]))
    return values


def with_holes(values: np.ndarray) -> np.ndarray:
    """The values, with NaN in place of infinity."""
    return np.where(infinite, np.nan, values) if (infinite := np.isinf(values)).any() else values


def as_flags(name: str, values: np.ndarray) -> Flags:
    if values.dtype != bool and (odd := np.flatnonzero((values != 0) & (values != 1))).size:
        raise UwcqlError(f"{name} has {values[odd[0]]:g} at row {odd[0]}, where only 0 or 1 can stand.")
    return values.astype(bool, copy=False)


def check_precision(observations: np.ndarray, columns: Sequence[object]) -> None:
    """Raise if float32, which policies take, would erase a signal that rides on a large offset, like a timestamp."""
    low, high = extremes(observations)
    offset, spread = np.abs(low), high - low
    # An offset or a spread below these limits means a constant with a simulator's rounding errors, and is allowed.
    if (lost := np.flatnonzero((offset > 10) & (spread > 1e-12 * offset) & (spread < 4 * ROUNDING * offset))).size:
        raise UwcqlError(
            f"column {columns[int(lost[0])]} of observations varies by only {spread[lost[0]]:.3g} around "
            f"{offset[lost[0]]:.3g}, which float32 cannot hold. "
            "Subtract that offset, here and when you call the policy."
        )
