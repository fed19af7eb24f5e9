"""Putting a table's rows in order and cutting them into episodes, by its ids, steps, clock and flags."""

import re
import shlex
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.cleaning import MOST_LOST_SHARE
from uwcql.trainer.data.columns import FLAGS
from uwcql.trainer.data.readers.beat import find_beat
from uwcql.trainer.data.readers.ordered_rows import MARKS, OrderedRows
from uwcql.trainer.data.readers.stamps import Clock
from uwcql.trainer.data.readers.timeline import Timeline
from uwcql.trainer.data.wording import counted

# A step with such a name is a count, so each number that it skips is a missing row. Another may be a coarse clock.
_COUNTER = re.compile("step|frame|index|idx|count|sample|tick|seq", re.IGNORECASE)


class Arrangement(NamedTuple):
    """`ends` flags each episode's last row. It is None if the table shows no more than its flags do."""

    rows: OrderedRows
    ends: Flags | None
    period: float
    notes: list[str]


def arranged(table: OrderedRows, clock: Clock | None, repairs: bool) -> Arrangement:
    is_unplaced, notes = _unplaced(table)
    if not (notes or any(map(table.has, ("episode", "step", "time")))):
        return Arrangement(table, None, 0.0, notes)
    rows = replace(table.pick(~is_unplaced), is_unplaced=is_unplaced) if notes else table
    rows = rows.sorted_by("episode", "step") if rows.has("episode") else rows
    cuts, period = np.zeros(len(rows), bool), 0.0
    if clock:
        timeline = Timeline(rows, clock)
        rows, cuts, period = timeline.rows, timeline.cuts, timeline.period
        notes += timeline.notes
    ends = rows.marked_ends()
    _check_flags(rows, ends)
    cuts |= rows.before_unplaced()
    is_thinned = rows.has("episode", "next_obs")  # each row is a whole step of a known episode, whatever is missing
    if rows.has("step") and (gaps := _step_gaps(rows, cuts, repairs) & ~cuts).any() and not is_thinned:
        cuts |= gaps
        notes.append(f"Cut at {counted(gaps.sum(), 'gap')} in {rows.name('step')}: after {rows.places(gaps)}")
    ends |= cuts
    if repairs and cuts.any() and not rows.has("next_obs"):
        # A row that the cuts leave by itself gives no step, and would count as an episode.
        is_lone = ends & np.roll(ends, 1) & (cuts | np.roll(cuts, 1))
        is_lone &= rows["terminated"] == 0 if rows.has("terminated") else True
        if is_lone.any() and not is_lone.all():
            notes.append(f"Left out {counted(is_lone.sum(), 'lone row')} between cuts: {rows.places(is_lone)}")
            rows, ends = rows.pick(~is_lone), ends[~is_lone]
    return Arrangement(rows, ends, period, notes)


def _unplaced(table: OrderedRows) -> tuple[Flags, list[str]]:
    """Flags the rows that lack an id, a step, a time or a flag. Nothing shows which rows such a one joins."""
    is_unplaced, notes = np.zeros(len(table), bool), []
    for role in filter(table.has, MARKS):
        if count := int((is_missing := np.isnan(table.columns[role])).sum()):
            finding, places = f"{table.name(role)} has no reading", table.places(is_missing)
            if count > MOST_LOST_SHARE * len(table):
                raise UwcqlError(
                    f"{finding} in {count:,} of {len(table):,} rows ({places}), which is over a fifth. "
                    f"Fill it in, or say --column {role}= to do without it."
                )
            notes.append(f"Left out {counted(count, 'row')} where {finding}, and cut there: {places}")
            is_unplaced |= is_missing
    return is_unplaced, notes


def _check_flags(rows: OrderedRows, ends: Flags) -> None:
    for role in filter(rows.has, FLAGS):
        if (early := np.flatnonzero(rows[role] * ~ends)).size:
            raise UwcqlError(
                f"{rows.place(early[0])}, column {rows.name(role)} ends an episode that goes on in "
                f"{rows.place(early[0] + 1)}. Give each episode an id of its own, and its rows in order."
            )


def _step_gaps(rows: OrderedRows, cuts: Flags, repairs: bool) -> Flags:
    """Flags the rows after which a step is missing. Raises if the step does not rise, but where the clock `cuts`."""
    strides = np.where(cuts, np.nan, rows.strides("step"))
    if (back := np.flatnonzero(strides <= 0)).size:
        as_clock = shlex.quote(f"time={rows.name('step')}")
        raise UwcqlError(
            f"{rows.place(back[0])} and {rows.place(back[0] + 1)} are of one episode, but the step does not rise. "
            f"Give each episode an id of its own or, if that column is a clock, say --column {as_clock} --column step=."
        )
    if repairs:
        return find_beat(strides, may_be_coarse=not _COUNTER.search(rows.name("step"))).gaps
    is_counted = (strides == 1).sum() > (strides > 1).sum() and not rows.has("next_obs")
    return np.asarray((strides > 1) & is_counted)
