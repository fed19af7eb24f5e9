"""From a log to the steps that can be learned from: those that touch no hole and no sentinel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.columns import TRUSTED
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.holes import Column, columns_of, flags_of, hole_findings, sentinel_findings
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.rewards import returns, reward_inputs, worked_out
from uwcql.trainer.data.wording import first_few

MOST_LOST_SHARE = 1 / 5


def cleaned(log: Log, formula: Formula | None, trusted: Sequence[str]) -> tuple[Dataset, list[str]]:
    """The log's sound transitions, with their rewards, and a sentence on each kind of step that was left out."""
    columns = columns_of(log, reward_inputs(log, formula), trusted)
    notes = []
    if (crashes := _blinding_crashes(log.rows.terminals, columns)).any():
        log, columns = _ending_where_they_began(log, columns, crashes)
        notes.append(f"Kept {crashes.sum():,} terminal steps whose next observation has no reading, as they need none")
    rows, usable = log.rows, log.usable
    at_holes = flags_of([column.hole_rows for column in columns], len(usable))
    at_sentinels = flags_of([column.sentinel_rows for column in columns], len(usable))
    kept = usable & ~at_holes & ~at_sentinels

    if formula:
        rewards, doubtful = worked_out(formula, log, columns, kept), np.zeros_like(kept)
    else:
        rewards, doubtful = cast(Floats, columns[-1].readings()) if rows.has_rewards else rows.rewards, at_sentinels
    if at_holes.any():
        notes.append(_about_holes(log, columns, usable & at_holes))
    if at_sentinels.any():
        notes.append(_about_sentinels(log, columns, usable & at_sentinels & ~at_holes, kept))
    if not (formula or notes):
        return log.transitions(), notes
    rows = replace(
        rows,
        rewards=rewards,
        has_rewards=rows.has_rewards or bool(formula),
        episode_returns=returns(rows, usable, rewards, doubtful),
    )
    return rows.select(kept), notes


def _blinding_crashes(terminals: Flags, columns: Sequence[Column]) -> Flags:
    """The terminal steps whose next observation lacks a reading, if most do: then a crash kills a sensor."""
    ends = [rows for column in columns if column.start for rows in (column.hole_rows, column.sentinel_rows)]
    crashes = flags_of(ends, len(terminals)) & terminals
    return crashes if 2 * crashes.sum() > terminals.sum() else np.zeros_like(terminals)


def _ending_where_they_began(log: Log, columns: Sequence[Column], steps: Flags) -> tuple[Log, list[Column]]:
    rows = log.rows
    following = np.where(steps[:, None], rows.observations, rows.next_observations)
    sensors = iter(following.T)
    return (
        replace(log, rows=replace(rows, next_observations=following)),
        [replace(column, values=next(sensors)) if column.start else column for column in columns],
    )


def _about_holes(log: Log, columns: Sequence[Column], lost: Flags) -> str:
    findings = first_few(hole_findings(columns, log.place), "; ")
    if lost.sum() > MOST_LOST_SHARE * log.usable.sum():
        raise UwcqlError(
            f"{_steps(log, lost)} would be lost, which is over a fifth, for holes: {findings}. "
            "Leave such a column out, or fill it in."
        )
    return f"Left out {_steps(log, lost)} for holes: {findings}{_worst_hit(log, lost)}"


def _about_sentinels(log: Log, columns: Sequence[Column], lost: Flags, kept: Flags) -> str:
    findings = first_few([*sentinel_findings(columns)], "; ")
    if not kept.any():
        raise UwcqlError(f"every step in it has a sentinel value: {findings}. Leave out a column that is dead.")
    return (
        f"Left out {_steps(log, lost)} for sentinel values, which mark glitches: {findings}{_worst_hit(log, lost)}. "
        f"If a column's are real, pass --column {TRUSTED}=NAME"
    )


def _steps(log: Log, lost: Flags) -> str:
    return f"{np.count_nonzero(lost):,} of {np.count_nonzero(log.usable):,} steps"


def _worst_hit(log: Log, lost: Flags) -> str:
    """Words on the files, and on the terminal steps, that lose more than their share."""
    groups = {f"steps of {name}": (lost[rows], log.usable[rows]) for name, rows in log.files.items()}
    groups["terminal steps"] = lost & log.rows.terminals, log.rows.terminals
    counts = [(name, np.count_nonzero(some), np.count_nonzero(every)) for name, (some, every) in groups.items()]
    hit = [f"{some:,} of {every:,} {name}" for name, some, every in counts if some > MOST_LOST_SHARE * every]
    return f". Among them are {first_few(hit, ', ')}" if hit else ""
