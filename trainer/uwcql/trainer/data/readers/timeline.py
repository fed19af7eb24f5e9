"""What a table's clock says of its rows: their order, their period, and where one does not follow from another."""

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Doubles, Flags
from uwcql.trainer.data.cleaning import MOST_LOST_SHARE
from uwcql.trainer.data.readers.beat import JITTER, Beat, find_beat, usual_stride
from uwcql.trainer.data.readers.date_formats import HOUR
from uwcql.trainer.data.readers.ordered_rows import OrderedRows
from uwcql.trainer.data.readers.stamps import Clock
from uwcql.trainer.data.wording import counted

# If the clock falls at more than this share of the rows, they are in no order at all.
SHUFFLED_SHARE = 0.25
# The period is said to change if this many rows running are slower or faster by this share.
STRETCH_ROWS, STRETCH_TOLERANCE = 100, 0.15
# In a short table, so few gaps are over a fifth of the steps, and still show no irregular clock.
FEW_GAPS = 3
_SEVERAL_UNITS = "If they are of several units or runs, name the column that tells them apart: --column episode=NAME."


class Timeline:
    """A table's rows along its clock.

    Attributes:
        rows: in the clock's order, without copies.
        cuts: flags those that the next row of their episode does not follow by one period.
    """

    def __init__(self, rows: OrderedRows, clock: Clock) -> None:
        self.rows, self.notes, self._clock = rows, [*clock.notes], clock
        self._is_shuffled = False
        strides = rows.strides("time")
        if (strides < 0).any() or (not rows.has("episode") and (np.diff(rows["time"]) < 0).any()):
            if not rows.has("episode", "step"):
                self._put_in_order(strides)
            strides = self.rows.strides("time")
        strides, beat = self._without_copies(strides)
        self._check(strides, beat)
        self.period = beat.period
        # Of rows that come too close together, none is known to follow from the row before or lead to the next.
        crowd = beat.crowded | np.roll(beat.crowded, 1) | np.roll(beat.crowded, -1)
        self.cuts: Flags = (beat.gaps | crowd | (strides < 0)) & ~np.isnan(strides)
        self._report(strides, beat)

    def _put_in_order(self, strides: Doubles) -> None:
        """Order each episode's rows by the clock, unless that would shuffle two runs of it together."""
        rows = self.rows
        if (strides < 0).sum() > (strides > 0).sum():
            orders = [rows.pick(slice(None, None, -1)).sorted_by("episode")]
            if (strides == 0).any():  # a program that sorts by a coarse clock leaves each tick's rows as they were
                orders.append(rows.sorted_by("episode", "time"))
            rows = min(orders, key=OrderedRows.roughness)
            strides = rows.strides("time")
        by_time, usual = rows.sorted_by("episode", "time"), usual_stride(strides)
        self._is_shuffled = bool((strides < 0).sum() > SHUFFLED_SHARE * np.count_nonzero(~np.isnan(strides)))
        fits = by_time is rows or self._is_shuffled or _count_crowded(by_time, usual) <= _count_crowded(rows, usual)
        self.rows = by_time if fits else rows

    def _without_copies(self, strides: Doubles) -> tuple[Doubles, Beat]:
        """Leave out each row that comes twice. On a coarse clock, though, a steady plant gives such rows too."""
        beat, is_copied = _beat_of(strides, self._clock), self.rows.copied(strides)
        if (count := is_copied.sum()) and (not beat.is_coarse or count == (strides == 0).sum()):
            self.notes.append(f"Left out {counted(count, 'repeated row')}: {self.rows.places(np.roll(is_copied, 1))}")
            self.rows, strides = self.rows.pick(~is_copied), strides[~is_copied]
            beat = _beat_of(strides, self._clock)
        return strides, beat

    def _check(self, strides: Doubles, beat: Beat) -> None:
        rows, name = self.rows, self._clock.name
        steps, ties = np.count_nonzero(strides >= 0), strides == 0
        if beat.is_coarse:
            sharing = round(steps / np.count_nonzero(strides > 0))
            is_mixed = ties.any() and (self._is_shuffled or 2 * rows.roughness(sharing) < rows.roughness())
        else:
            is_mixed = ties.sum() > MOST_LOST_SHARE * steps
        if is_mixed:
            raise UwcqlError(
                f"{ties.sum():,} rows have the same time in {name} as another ({rows.places(ties)}), and nothing "
                f"shows which follows which. {_SEVERAL_UNITS}"
            )
        irregular = beat.gaps | beat.crowded
        if irregular.sum() > max(FEW_GAPS, MOST_LOST_SHARE * steps) and not rows.has("next_obs"):
            raise UwcqlError(
                f"its rows have no one period. By {name} they are usually {self._clock.span(beat.period)} apart, but "
                f"{irregular.sum():,} of {steps:,} steps are not, which is over a fifth: after "
                f"{rows.places(irregular)}. If it was logged on change, or its period changes, "
                "export it at one fixed interval."
            )

    def _report(self, strides: Doubles, beat: Beat) -> None:
        rows, clock, note = self.rows, self._clock, self.notes.append
        if beat.is_coarse:
            note(
                f"The clock {clock.name} is coarse, so the rows are taken to be evenly {clock.span(beat.period)} apart"
            )
        if (gaps := beat.gaps & ~rows.before_unplaced()).any():
            note(f"Cut at {counted(gaps.sum(), 'gap')} in {clock.name}: after {rows.places(gaps)}")
        if count := beat.crowded.sum():
            note(
                f"Cut around {counted(count, 'row')} with the same time in {clock.name} as the row before, or nearly: "
                f"{rows.places(np.roll(beat.crowded, 1))}"
            )
        if (falls := strides < 0).any():
            is_an_hour = clock.zone == "" and (np.abs(strides[falls] + HOUR - beat.period) <= beat.period).any()
            note(
                f"The clock {clock.name} goes back {counted(falls.sum(), 'time')}, so the rows keep the table's order "
                f"and are cut there: after {rows.places(falls)}"
                + ". That may be the end of summer time, which is no gap if the times have a zone"
                * bool(is_an_hour)
            )
        if not beat.is_coarse:
            self._report_change(np.where(self.cuts, np.nan, strides))

    def _report_change(self, strides: Doubles) -> None:
        """A small change of period passes for jitter at each row, and shows only in a stretch of them."""
        size = min(STRETCH_ROWS, max(len(strides) // 4, STRETCH_ROWS // 4))
        stretches = strides[: len(strides) // size * size].reshape(-1, size).mean(axis=1)
        if not np.isnan(stretches).all():
            fastest, slowest = int(np.nanargmin(stretches)), int(np.nanargmax(stretches))
            if stretches[slowest] > (1 + STRETCH_TOLERANCE) * stretches[fastest]:
                first, second = (
                    f"{self._clock.span(stretches[at])} apart from {self.rows.place(at * size)}"
                    for at in sorted([fastest, slowest])
                )
                self.notes.append(f"The period changes, which a policy cannot see: rows are {first}, and {second}")


def _beat_of(strides: Doubles, clock: Clock) -> Beat:
    return find_beat(np.where(strides < 0, np.nan, strides), clock.resolution)


def _count_crowded(rows: OrderedRows, usual: float) -> int:
    """How many rows come too soon after another of their id, without being its copy."""
    strides = rows.strides("time") if rows.has("episode") else np.diff(rows["time"], append=np.nan)
    return int(((strides >= 0) & (strides < JITTER * usual) & ~rows.copied(strides)).sum())
