"""Sentinels: numbers such as -9999 or 32767, which a logger writes where it has no reading.

Distance alone cannot tell one from a crash penalty, an impact or a rare move of a valve. So a sentinel must both
look like one and stand apart from the rest of its column. Only a rare action far outside its actuator's working range
need not look like one.
"""

import math

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.reductions import extremes

_NINES = [10**digits - 1 for digits in range(3, 11)]
_NINES += [nines + decimals for nines in (999, 9999, 99999) for decimals in (0.25, 0.9, 0.99)]
_INTEGER_LIMITS = [2**bits - less for bits in (15, 16, 23, 24, 31, 32, 63, 64) for less in (0, 1)]
# A 16-bit register often counts tenths or hundredths.
_SCALED_LIMITS = [limit / scale for limit in (32767, 32768, 65535) for scale in (10, 100)]
_SENTINEL_SIZES = np.array([*_NINES, *_INTEGER_LIMITS, *_SCALED_LIMITS], np.float32)
# Two nines count only when negative: 99 is too often a real value.
_SHORT_NINES = np.array([-99, -99.9, -99.99], np.float32)
# Nothing that is measured comes near the limit of float32, but many fill values do.
HUGE = 1e30
# Any other whole number is a sentinel if it is this many times the size of the rest of its column, and this large.
LONE_RATIO, LONE_SIZE = 100, 1e4
# Replaces LONE_SIZE for rewards, whose penalties may be any round number, and for a column that is otherwise all zero.
LONE_SIZE_UNSCALED = 1e9
# Below that size, such a number must also be this rare, or it is a second level, like another product's setpoint.
LONE_SHARE = 0.02
# A value that could be real is kept if it fills more than this share of its column: a valve's usual opening, say.
# The second share applies if the column has only one other value, as with a switch's "on".
USUAL_SHARE, SECOND_LEVEL_SHARE = 0.5, 0.25
# Other glitches must not hide a sentinel, so a column's range omits this share at each end, or this many at most.
TRIMMED_SHARE, MOST_TRIMMED = 0.005, 10
# An action among this share at either end is wild if it lies beyond the others by this many times their size or range.
WILD_SHARE, WILD_RATIO = 0.01, 5
# An actuator that is held nearly still, to this share of its setting, does make large moves, and gets this ratio.
STILL_SHARE, STILL_RATIO = 0.2, 50
# An action is never wild if it could be a percentage, or if its actuator rests near zero or has a long tail.
PERCENT, RESTING_SIZE, LONG_TAIL_RATIO = 100, 0.5, 5
_SAMPLE_ROWS = 5000


def sentinels_by_column(*tables: Floats) -> dict[int, Floats]:
    """The sentinels of each column that has any. The tables have the same columns, and may hold NaN."""
    # A sentinel is an extreme, so a sample with the extremes in it cheaply rules out nearly every column that has none.
    rng = np.random.default_rng(0)
    samples = [table[rng.choice(len(table), min(len(table), _SAMPLE_ROWS), replace=False)] for table in tables]
    sample = np.vstack([*samples, *(extreme for table in tables for extreme in extremes(table))])
    found = {
        column: _sentinels(np.concatenate([table[:, column] for table in tables]), LONE_SIZE)
        for column, values in enumerate(sample.T)
        if _standing_apart(_without_holes(values), LONE_SIZE)[0].size
    }
    return {column: values for column, values in found.items() if values.size}


def action_sentinels(actions: Floats) -> dict[int, Floats]:
    """The sentinels of each action column that has any, wild actions included.

    An actuator has a working range, unlike a sensor, and one value far outside it would set the policy's bounds.
    """
    found = sentinels_by_column(actions)
    low, high = extremes(actions)
    for column in np.flatnonzero(np.maximum(high, -low) > PERCENT).tolist():
        known = found.get(column, np.empty(0, np.float32))
        values = _without_holes(actions[:, column])
        if (wild := _wild_actions(values[~np.isin(values, known)])).size:
            found[column] = np.union1d(known, wild)
    return found


def _wild_actions(actions: Floats) -> Floats:
    """The actions of one actuator that lie far outside its working range, whatever their digits."""
    low, high = _trimmed_range(actions, math.ceil(WILD_SHARE * len(actions)))
    size = max(-low, high)
    if not RESTING_SIZE <= size <= LONG_TAIL_RATIO * np.median(np.abs(actions)):
        return actions[:0]
    margin = STILL_RATIO * size if high - low < STILL_SHARE * size else WILD_RATIO * max(size, high - low)
    return actions[
        (actions < np.float64(min(low - margin, -PERCENT))) | (actions > np.float64(max(high + margin, PERCENT)))
    ]


def _trimmed_range(values: Floats, count: int) -> tuple[float, float]:
    """The range of the values without the `count` least and the `count` greatest. Up to a quarter go at each end."""
    count = min(count, (len(values) - 1) // 4)
    low, high = np.partition(values, [count, -1 - count])[[count, -1 - count]].tolist()
    return low, high


def reward_sentinels(rewards: Floats, terminals: Flags, last_rows: NDArray[np.int64]) -> Floats:
    """The sentinels among the rewards. `last_rows` has the index of each episode's last step."""

    def is_earned(value: np.float32) -> bool:
        """Whether this is a real crash penalty or prize: a number of nines that is paid only as episodes end."""
        if abs(value) not in np.array(_NINES, np.float32) or len(last_rows) == len(rewards):
            return False
        rows = np.flatnonzero(rewards == value)
        return bool(terminals[rows].all() or (len(rows) > 1 and np.isin(rows, last_rows).all()))

    return np.array([value for value in _sentinels(rewards, LONE_SIZE_UNSCALED) if not is_earned(value)], np.float32)


def rows_with(table: Floats, sentinels: dict[int, Floats]) -> Flags:
    """A mask of the rows that have one of their columns' sentinels."""
    rows = np.zeros(len(table), bool)
    for column, values in sentinels.items():
        rows |= np.isin(table[:, column], values)
    return rows


def _without_holes(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _sentinels(column: Floats, lone_size: float) -> Floats:
    """One column's sentinels: the values that stand apart, less those that are common enough to be real."""
    column = _without_holes(column)
    values, low, high = _standing_apart(column, lone_size)
    if not values.size:
        return values
    _, counts = np.unique(column[np.isin(column, values)], return_counts=True)
    is_usual = counts > len(column) * (USUAL_SHARE if high > low else SECOND_LEVEL_SHARE)
    could_be_real = (np.abs(values) < LONE_SIZE_UNSCALED) & ((values > 0) | (low < 0))
    return values[~(is_usual & could_be_real)]


def _standing_apart(column: Floats, lone_size: float) -> tuple[Floats, float, float]:
    """The values that look like sentinels and stand apart, and the range of the rest."""
    if not column.size:
        return column, 0, 0
    suspect = _look_like_sentinels(column)
    if suspect.all():  # as when the real value is a steady 999
        values, counts = np.unique(column, return_counts=True)
        suspect = column != values[counts.argmax()]
    while (lone := _lone_size(column[~suspect], lone_size)) is not None:
        suspect |= np.abs(column) == lone
    rest, values = column[~suspect], np.unique(column[suspect])
    low, high = _trimmed_range(rest, min(int(TRIMMED_SHARE * len(rest)), MOST_TRIMMED))
    gaps = np.maximum(low - values.astype(np.float64), values.astype(np.float64) - high)
    return values[(gaps > high - low) | ((values < 0) & (low >= 0))], low, high


def _look_like_sentinels(values: Floats) -> Flags:
    sizes = np.abs(values)
    alike: Flags = sizes >= _SENTINEL_SIZES.min()
    alike[alike] = np.isin(sizes[alike], _SENTINEL_SIZES) | (sizes[alike] >= HUGE)
    return alike | np.isin(values, _SHORT_NINES)


def _lone_size(values: Floats, least: float) -> float | None:
    """The greatest magnitude among the values, if it is a rare whole number far above all others, or else None.

    Real outliers come in many sizes, so they have others near them.
    """
    sizes = np.abs(values)
    greatest = float(sizes.max())
    if greatest < least or not greatest.is_integer() or not (others := sizes < greatest).any():
        return None
    if greatest < LONE_SIZE_UNSCALED and (~others).sum() > max(1, LONE_SHARE * len(sizes)):
        return None
    second = float(sizes.max(where=others, initial=0))
    return greatest if greatest >= (LONE_RATIO * second if second else LONE_SIZE_UNSCALED) else None
