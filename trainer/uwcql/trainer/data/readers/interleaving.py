"""Telling when rows come from several environments in turn, as a vector environment's replay buffer has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.episodes import Integers
from uwcql.trainer.data.readers.ruler import SAME, Ruler, some, typical

# How far a row's successor is looked for: by its next observation, and by likeness alone.
_MOST_ENVIRONMENTS, _MOST_ALIKE = 4096, 256
_PROBES, _FEWEST_PROBES = 48, 6
_REMEDY = "Give each environment's rows together, or an axis or an episode column that tells them apart."


@dataclass(frozen=True)
class Turns:
    """`environments` is 0 if they keep no fixed order."""

    environments: int
    certain: bool = True


def find_turns(arrays: Mapping[str, Any], ends: Flags) -> Turns | None:
    """How the environments take turns, or None if each row follows from the one before, or all are shuffled."""
    if "next_observations" in arrays:
        return _by_successors(arrays["observations"], arrays["next_observations"], ends)
    return _by_likeness(arrays["observations"], ends)


def check_in_order(arrays: Mapping[str, Any]) -> list[str]:
    """Raise if the rows are interleaved. If they only seem to be, return a sentence that says so."""
    flags = [arrays[name] for name in ("terminals", "timeouts", "episode_terminals") if name in arrays]
    if not (turns := find_turns(arrays, np.logical_or.reduce(flags))):
        return []
    if turns.certain:
        raise UwcqlError(
            f"its rows are interleaved: {turns.environments or 'several'} environments take turns. {_REMEDY}"
        )
    return [
        f"Each row is far more like the one {turns.environments} rows on than like the next, "
        f"as if {turns.environments} environments were interleaved. If so: {_REMEDY}".removesuffix(".")
    ]


def _by_successors(now: np.ndarray, after: np.ndarray, ends: Flags) -> Turns | None:
    distance = Ruler(now)
    rows = some(np.flatnonzero(~ends[:-1]))
    rows = rows[distance(now[rows], after[rows]) > 10 * SAME]  # a plant at rest leads to any row
    if len(rows) < _FEWEST_PROBES or np.mean(distance(after[rows], now[rows + 1]) <= SAME) > 0.4:
        return None

    def offsets(row: int) -> Integers:
        first = max(0, row - _MOST_ENVIRONMENTS)
        return np.flatnonzero(distance(now[first : row + _MOST_ENVIRONMENTS + 1], after[row]) <= SAME) + first - row

    found = [offsets(row) for row in some(rows, _PROBES).tolist()]
    votes = np.bincount(np.concatenate([each[each > 0] for each in found]), minlength=2)
    stride = int(votes.argmax())
    if stride > 1 and votes[stride] >= 0.75 * np.count_nonzero([each.size for each in found]) >= len(found) / 3:
        return None if _spans_several_steps(now, after, ends, stride) else Turns(stride)
    ahead = [each[0] > 0 for each in found if len(each) == 1]
    return Turns(0) if len(ahead) >= _PROBES / 2 and all(ahead) else None


def _spans_several_steps(now: np.ndarray, after: np.ndarray, ends: Flags, stride: int) -> bool:
    """Whether it is one environment, with each next observation `stride` steps ahead.

    Then its rows go on smoothly, and those just before an end do not lead past it.
    """
    distance = Ruler(now)
    turns, before_ends = some(np.arange(stride - 1, len(now) - 1, stride)), _before(ends, stride)
    apart, step = distance(now[turns], now[turns + 1]), distance(now[turns], after[turns])
    astray = distance(after[before_ends], now[before_ends + stride])
    return typical(apart[step > SAME]) < 0.75 * typical(step[step > SAME]) or typical(astray) > SAME


def _before(ends: Flags, stride: int) -> Integers:
    """Some rows that end nothing, but come just before one that does."""
    return some(np.flatnonzero(~ends[: -stride - 1] & ends[1:-stride]))


def _by_likeness(observations: np.ndarray, ends: Flags) -> Turns | None:
    distance = Ruler(observations)

    def apart(rows: Integers, lag: int) -> NDArray[np.float64]:
        return distance(observations[rows], observations[rows + lag])

    # Environments that start together meet their time limits together, which makes a run of flags.
    last_rows = np.flatnonzero(ends)
    runs = np.diff(np.flatnonzero(np.diff(last_rows, prepend=-2) > 1), append=len(last_rows))
    if runs.size and 1 < (stride := int(np.median(runs))) <= len(ends) / 3:
        rows = some(np.arange(len(ends) - stride))
        own, beside = apart(rows, stride), apart(rows, 1)
        if typical(own[own + beside > SAME]) < 0.8 * typical(beside[own + beside > SAME]):
            return Turns(stride)
    if not (stride := _nearest_lag(observations)):
        return None
    # Otherwise one environment's reset leaves the row before it, which is another's, on its course.
    rows = _before(ends, stride)
    usual = max(typical(apart(rows, stride)), typical(apart(some(np.arange(len(ends) - stride)), stride), 0.75))
    return Turns(stride, certain=typical(apart(rows + 1, stride)) > 3 * usual)


def _nearest_lag(observations: np.ndarray) -> int:
    """How many rows on an observation is far more alike than at any row before that, or 0."""
    distance, most = Ruler(observations), min(_MOST_ALIKE, len(observations) // 4)
    rows, apart = some(np.arange(len(observations) - most), 4 * _PROBES), list[float]()
    for lag in range(1, most + 1):
        here = typical(distance(observations[rows], observations[rows + lag]))
        if apart and SAME < here < min(apart) / 3:
            return lag
        apart.append(here)
        # A cycle also comes back to where it was, but moves away only little by little.
        if here <= SAME or here > 3 * apart[0]:
            break
    return 0
