"""Sentinels: numbers such as -9999 or 32767, which a logger writes where it has no reading.

Distance alone cannot tell one from a crash penalty, an impact or a rare move of a valve. So a sentinel must both
look like one and stand apart from the rest of its column.
"""

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.tensors import Flags, Floats

_NINES = [10**digits - 1 for digits in range(3, 11)]
_NINES += [nines + decimals for nines in (999, 9999, 99999) for decimals in (0.25, 0.9, 0.99)]
_INTEGER_LIMITS = [2**bits - less for bits in (15, 16, 31, 32, 63, 64) for less in (0, 1)]
# A 16-bit register often counts tenths or hundredths.
_SCALED_LIMITS = [limit / scale for limit in (32767, 32768, 65535) for scale in (10, 100)]
_USUAL_SIZES = np.array([*_NINES, *_INTEGER_LIMITS, *_SCALED_LIMITS], np.float32)
# Nothing that is measured comes near the limit of float32, but many fill values do.
HUGE = 1e30
# Any other whole number is one if it is this many times the size of all else in its column, and at least this large.
LONE_RATIO, LONE_SIZE = 100, 1e4
# The least size for rewards, whose penalties may be any round number, and for a column that is otherwise all zero.
LONE_SIZE_UNSCALED = 1e9
# In more rows than this share, a value that could be real is: a valve's usual opening, or a switch's "on".
USUAL_SHARE, SECOND_LEVEL_SHARE = 0.5, 0.25
# The rarest actions are glitches, whatever they look like, past a gap of this ratio in size, if at least this large.
WILD_SHARE, WILD_RATIO, WILD_SIZE = 0.01, 50, 1000
# But an actuator that rests near zero, or has a long tail, really makes such moves. So the others must reach this
# size, and no more than this many times their median.
WORKING_SIZE, WORKING_SPREAD = 0.5, 5
_SAMPLE_ROWS = 5000


def sentinels_by_column(*tables: Floats) -> dict[int, Floats]:
    """The sentinels of each column that has any. The tables have the same columns."""
    # A sentinel is an extreme, so a sample with the extremes in it clears nearly every sound column at little cost.
    rng = np.random.default_rng(0)
    samples = [table[rng.choice(len(table), min(len(table), _SAMPLE_ROWS), replace=False)] for table in tables]
    sample = np.vstack([*samples, *(extreme for table in tables for extreme in (table.min(0), table.max(0)))])
    found = {
        column: _sentinels(np.concatenate([table[:, column] for table in tables]), LONE_SIZE)
        for column, values in enumerate(sample.T)
        if _apart(values, LONE_SIZE)[0].size
    }
    return {column: values for column, values in found.items() if values.size}


def action_sentinels(actions: Floats) -> dict[int, Floats]:
    """An actuator has a range, which a reading has not, and one value far outside it would set the policy's bounds."""
    found = sentinels_by_column(actions)
    for column in np.flatnonzero(np.maximum(actions.max(0), -actions.min(0)) >= WILD_SIZE).tolist():
        known = found.get(column, np.empty(0, np.float32))
        values = actions[:, column][~np.isin(actions[:, column], known)]
        sizes = np.abs(values)
        top = np.unique(sizes[sizes >= np.quantile(sizes, 1 - WILD_SHARE, method="lower")])
        past_gap = top[1:][(top[1:] / WILD_RATIO >= top[:-1]) & (top[1:] >= WILD_SIZE)]
        if past_gap.size and WORKING_SIZE <= top[0] <= WORKING_SPREAD * np.median(sizes):
            found[column] = np.union1d(known, values[sizes >= past_gap[0]])
    return found


def reward_sentinels(rewards: Floats, terminals: Flags, last_rows: NDArray[np.int64]) -> Floats:
    def is_earned(value: np.float32) -> bool:
        """A row of nines that is paid only as episodes end is the penalty for a crash, or the prize for a goal."""
        if abs(value) not in np.array(_NINES, np.float32) or len(last_rows) == len(rewards):
            return False
        rows = np.flatnonzero(rewards == value)
        return bool(terminals[rows].all() or (len(rows) > 1 and np.isin(rows, last_rows).all()))

    return np.array([value for value in _sentinels(rewards, LONE_SIZE_UNSCALED) if not is_earned(value)], np.float32)


def rows_with(table: Floats, sentinels: dict[int, Floats]) -> Flags:
    rows = np.zeros(len(table), bool)
    for column, values in sentinels.items():
        rows |= np.isin(table[:, column], values)
    return rows


def _sentinels(column: Floats, lone_size: float) -> Floats:
    values, low, high = _apart(column, lone_size)
    if not values.size:
        return values
    _, counts = np.unique(column[np.isin(column, values)], return_counts=True)
    is_usual = counts > len(column) * (USUAL_SHARE if high > low else SECOND_LEVEL_SHARE)
    could_be_real = (np.abs(values) < LONE_SIZE_UNSCALED) & ((values > 0) | (low < 0))
    return values[~(is_usual & could_be_real)]


def _apart(column: Floats, lone_size: float) -> tuple[Floats, float, float]:
    """The values that look like sentinels and stand apart, and the range of the rest."""
    suspect = _look_like_sentinels(column)
    if suspect.all():  # as when the real value is a steady 999
        values, counts = np.unique(column, return_counts=True)
        suspect = column != values[counts.argmax()]
    while (lone := _lone_size(column[~suspect], lone_size)) is not None:
        suspect |= np.abs(column) == lone
    rest, values = column[~suspect], np.unique(column[suspect])
    low, high = float(rest.min()), float(rest.max())
    gaps = np.maximum(low - values.astype(np.float64), values.astype(np.float64) - high)
    return values[(gaps > high - low) | ((values < 0) & (low >= 0))], low, high


def _look_like_sentinels(values: Floats) -> Flags:
    sizes = np.abs(values)
    alike: Flags = sizes >= _USUAL_SIZES.min()
    alike[alike] = np.isin(sizes[alike], _USUAL_SIZES) | (sizes[alike] >= HUGE)
    return alike


def _lone_size(values: Floats, least: float) -> float | None:
    """The greatest size among the values, if no other comes near it. Real outliers come in many sizes."""
    sizes = np.abs(values)
    greatest = float(sizes.max())
    if greatest < least or not greatest.is_integer() or not (others := sizes < greatest).any():
        return None
    second = float(sizes.max(where=others, initial=0))
    return greatest if greatest >= (LONE_RATIO * second if second else LONE_SIZE_UNSCALED) else None
