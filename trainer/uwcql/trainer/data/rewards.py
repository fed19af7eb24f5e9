"""A log's rewards, from its own column or from a formula, and the returns that they add up to."""

import difflib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.card import default_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.holes import Column
from uwcql.trainer.data.log import Log, position_of
from uwcql.trainer.data.wording import first_few


def reward_inputs(log: Log, formula: Formula | None) -> dict[str, NDArray[np.floating]]:
    """The columns that the rewards come from, by name, but for observations and actions."""
    has_rewards = log.rows.has_rewards
    if formula is None:
        return {log.reward_name: log.rows.rewards} if has_rewards else {}
    logged = {name: log.rows.rewards for name in formula.names if has_rewards and log.is_reward(name)}
    return {**logged, **log.other_columns}


def worked_out(formula: Formula, log: Log, columns: Sequence[Column], needed: Flags) -> Floats:
    """The formula's rewards, with NaN where it has none. Raises if it has none for a `needed` row."""
    inputs = {name: _column(name, log, columns).readings() for name in formula.names}
    exact = formula(inputs, len(needed))
    with np.errstate(over="ignore"):
        rewards = exact.astype(np.float32)
    is_lost = ~np.isfinite(rewards)
    if (bad := np.flatnonzero(is_lost & needed)).size:
        row = int(bad[0])
        given = first_few([f"{name} is {values[row]:.7g}" for name, values in inputs.items()], ", ")
        raise UwcqlError(
            f"the reward formula gives {exact[row]:.7g} at {log.place(row)}"
            + f", where {given}" * bool(given)
            + ". A reward must be a finite number that fits float32"
            + (f", and {len(bad):,} are not." if len(bad) > 1 else ".")
        )
    rewards[is_lost] = np.nan
    return rewards


def _column(name: str, log: Log, columns: Sequence[Column]) -> Column:
    """The column of that name. Any sensor has a `next_NAME`, and one that has no name of its own goes by number."""
    names, sensors = [column.name for column in columns], log.sensor_names()
    numbered = [] if log.rows.observation_names else default_names(len(sensors), ())
    for known in (names, _with_next(sensors), _with_next(numbered)):
        if (index := position_of(name, known)) is not None:
            return columns[index]
    by_lower_case = {known.lower(): known for known in names}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    listed = [column.name for column in columns if column.start is None]
    raise UwcqlError(
        f"it has no column {name!r}, which the reward formula uses. "
        + (f"Did you mean `{by_lower_case[nearest[0]]}`?" if nearest else f"It has {first_few(listed, ', ')}.")
    )


def _with_next(sensors: Sequence[str]) -> list[str]:
    return [*sensors, *(f"next_{sensor}" for sensor in sensors)]


def returns(rows: Dataset, usable: Flags, rewards: Floats, doubtful: Flags) -> NDArray[np.float64]:
    """Each episode's return, in which a reward that is NaN counts as the episode's mean.

    So does a `doubtful` one that lies far outside the range of the rest, since it may have come from a sentinel.
    """
    credible = ~np.isnan(rewards)
    if doubtful.any():
        sound = rewards[credible & ~doubtful]
        low, high = np.float64(sound.min()), np.float64(sound.max())
        credible &= (low - (high - low) <= rewards) & (rewards <= high + (high - low))
    episodes, unknown = rows.episodes, np.flatnonzero(~credible)
    known = np.where(credible, rewards, np.float32(0))
    # A last row with neither an action nor a reward only shows where the episode ended.
    unknown = unknown[usable[unknown] | ~np.isnan(rows.actions[unknown]).all(axis=1)]
    ordinary = credible & ~rows.terminals
    averages = episodes.sums(np.where(ordinary, known, np.float32(0))) / episodes.sums(ordinary).clip(min=1)
    known[unknown] = averages[np.searchsorted(episodes.ends, unknown, side="right")]
    return episodes.sums(known)
