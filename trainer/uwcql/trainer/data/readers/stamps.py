"""A table's clock, from its cells: dates and times, or plain numbers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Doubles
from uwcql.trainer.data.columns import DATE_ORDERS, DATES
from uwcql.trainer.data.readers.beat import usual_stride
from uwcql.trainer.data.readers.cells import CellReader, Place, is_number, plain
from uwcql.trainer.data.readers.date_formats import DAY, DateFormat, format_of
from uwcql.trainer.data.readers.no_reading import has_no_reading, means_no_reading

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Digits alone, from the year to the minute or second. No clock that counts from 1970 is near these today.
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[012])[0-3]\d[012]\d([0-5]\d){1,2}")
_MOST_FORMATS = 300
_GREATEST_EXACT = 2**53
_ORDER_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class Clock:
    """Each row's time, or NaN if it has none.

    Attributes:
        resolution: 0 for plain numbers. Else the times are seconds, and this is that of the finest field written.
        zone: "UTC" for dates that had a zone, "" for others, and None if the times cannot be shown as dates.
        origin: what was taken off numbers that have too many digits for float64.
    """

    name: str
    times: Doubles
    resolution: int = 0
    zone: str | None = None
    notes: tuple[str, ...] = ()
    origin: int = 0

    def date(self, row: int) -> str:
        if self.zone is None or np.isnan(self.times[row]):
            return ""
        return f"{str(np.datetime64(int(self.times[row]), 's')).replace('T', ' ')} {self.zone}".strip()

    def span(self, length: float) -> str:
        return f"{length:g} s" if self.resolution else f"{length:g}"


class _Misfit(NamedTuple):
    """The first cell that rules out an order of day, month and year."""

    row: int
    order: str
    place: str
    cell: str

    def __str__(self) -> str:
        return f"{self.place} has {self.cell[:40]!r}"


class ClockReader:
    """Reads a column of times, or a column of dates with one of times of day, a batch at a time.

    Dates such as 01/02/03 are read in every order, until a cell rules one out.
    """

    def __init__(self, names: Sequence[str], cells: CellReader, given_order: Sequence[str]) -> None:
        self._names, self._cells = names, cells
        orders = [order.lower() for order in given_order] or DATE_ORDERS
        self._parts: dict[str, list[Doubles]] = {order: [] for order in orders}
        self._is_order_given = bool(given_order)
        self._misfits: list[_Misfit] = []
        self._rows = 0
        self._formats: set[DateFormat] = set()
        self._is_numeric: dict[str, bool] = {}
        self._origin: int | None = None

    def add(self, columns: Sequence[pa.Array], place: Place) -> None:
        named = zip(self._names, columns, strict=True)
        readings = [self._times(plain(cells), name, place) for name, cells in named]
        for order, parts in self._parts.items():
            first, *second = (reading[order] for reading in readings)
            if second and (any(self._is_numeric.values()) or ((first % DAY > 0) & (second[0] % DAY > 0)).any()):
                raise UwcqlError(f"{' and '.join(self._names)} are not a date and a time of day. Name one for time.")
            parts.append(sum(second, first))
        self._rows += len(columns[0])

    def finish(self, place: Place) -> Clock:
        name, formats = " and ".join(self._names), self._formats
        needs_order = any(each.needs_order for each in formats)
        orders = [*self._parts][: None if needs_order else 1]
        readings = {order: np.concatenate(self._parts[order]) for order in orders}
        self._parts.clear()
        times, notes = readings[orders[0]], list[str]()
        if len(readings) > 1:
            times, note = _settled(readings, name, place)
            notes.append(note)
        if not formats:
            return Clock(name, times, origin=self._origin or 0)
        has_date = any(each.has_date for each in formats)
        if not has_date and np.fmax.reduce(times) <= DAY and any(each.pattern for each in formats):  # times of day
            known = ~np.isnan(times)
            times[known] = np.unwrap(times[known], period=DAY)
        zone = None if notes or not has_date else "UTC" * any(each.has_zone for each in formats)
        return Clock(name, times, min(each.resolution for each in formats), zone, tuple(notes))

    def _times(self, cells: pa.Array, name: str, place: Place) -> dict[str, Doubles]:
        """The cells' times in each order of dates that is still possible."""
        if pa.types.is_temporal(cells.type):
            return dict.fromkeys(self._parts, self._from_temporal(cells))
        if name not in self._is_numeric:
            if (first := _first_reading(cells)) is None:
                return dict.fromkeys(self._parts, np.full(len(cells), np.nan))
            self._is_numeric[name] = is_number(first) and not _PACKED_DATE.fullmatch(first)
        if self._is_numeric[name]:
            return dict.fromkeys(self._parts, self._from_numbers(cells, name, place))
        readings: dict[str, Doubles] = {}
        for order in [*self._parts]:
            if readings and not any(each.needs_order for each in self._formats):
                readings[order] = next(iter(readings.values()))
            elif (times := self._from_text(cells.cast(pa.string()), order, name, place)) is not None:
                readings[order] = times
        if not readings:
            raise self._unreadable()
        self._parts = {order: self._parts[order] for order in readings}
        return readings

    def _from_temporal(self, cells: pa.Array) -> Doubles:
        is_date = pa.types.is_date(cells.type)
        cells = cells.cast(pa.timestamp("ms")) if is_date else cells
        kind = cells.type
        pattern = "%d" if pa.types.is_timestamp(kind) else "%H" if pa.types.is_time(kind) else ""
        has_zone = bool(getattr(kind, "tz", None))
        self._formats.add(DateFormat(pattern, None, 0, DAY if is_date else 1, has_zone, needs_order=False))
        ticks = cells.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).fill_null(0).to_numpy()
        whole, rest = np.divmod(ticks, _TICKS_A_SECOND[kind.unit])
        seconds: Doubles = np.where(cells.is_null(), np.nan, whole + rest / _TICKS_A_SECOND[kind.unit])
        return seconds

    def _from_numbers(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        """Nanoseconds since 1970 have too many digits for float64, so those count from the first of them."""
        times = self._cells.numbers(cells, name, place)
        if not (known := ~np.isnan(times)).any():
            return times
        if self._origin is None:
            self._origin = int(first) if abs(first := times[known][0]) > _GREATEST_EXACT else 0
        if not self._origin:
            return times
        times = times - self._origin
        with suppress(pa.ArrowInvalid):  # they are not whole numbers, so they have no more digits than were read
            times[known] = pc.subtract(cells.filter(known).cast(pa.int64()), self._origin)
        return times

    def _from_text(self, cells: pa.Array, order: str, name: str, place: Place) -> Doubles | None:
        """None if a cell is no date in this order. A column may mix formats, as when midnight has no time."""
        times, rows, left = np.full(len(cells), np.nan), np.arange(len(cells)), cells
        for _ in range(_MOST_FORMATS):
            if not len(left):
                return times
            if means_no_reading(left[0].as_py()):
                is_left = pc.invert(has_no_reading(left)).to_numpy(zero_copy_only=False)
            elif found := _fitting_format(left, order):
                self._formats.add(found)
                times[rows] = seconds = found.seconds(left)
                is_left = np.isnan(seconds)
            else:
                break
            rows, left = rows[is_left], left.filter(is_left)
        if not len(left):
            return times
        row = int(rows[0])
        self._misfits.append(_Misfit(self._rows + row, order, f"{place(row)}, column {name}", left[0].as_py()))
        return None

    def _unreadable(self) -> UwcqlError:
        last = max(self._misfits)
        if self._is_order_given:
            return UwcqlError(f"{last}, which is no date or time with the {_ORDER_WORDS[last.order]}.")
        for other in self._misfits:
            if other.order != "ymd" and _fitting_format(pa.array([last.cell]), other.order):
                return UwcqlError(f"its dates fit no one order of day and month: {other}, but {last}.")
        return UwcqlError(f"{last}, which is no date or time that uwcql reads. One form is 2030-12-31 23:59:00.")


def _fitting_format(cells: pa.Array, order: str) -> DateFormat | None:
    """The format of the first cell, if that is a real date or time in this order."""
    found = format_of(cells[0].as_py(), order)
    return found if found and not np.isnan(found.seconds(cells[:1])[0]) else None


def _first_reading(cells: pa.Array) -> str | None:
    return next((str(cell) for cell in cells.cast(pa.string()) if not means_no_reading(cell.as_py())), None)


def _settled(readings: dict[str, Doubles], name: str, place: Place) -> tuple[Doubles, str]:
    """The times, and a sentence on why, where every date is valid in several orders. Raises if the order matters."""
    first = next(iter(readings.values()))
    known = np.flatnonzero(~np.isnan(first))
    strides = {order: np.abs(np.diff(times[known])) for order, times in readings.items()}
    doubt = f"the dates in {name} could be {' or '.join(_ORDER_WORDS[order] for order in readings)}"
    fix = " or ".join(f"--column {DATES}={order}" for order in readings)
    differ = np.ptp([*strides.values()], axis=0) > 1
    usual = usual_stride(next(iter(strides.values()))[~differ])
    running = [order for order in readings if (strides[order][differ] <= 2 * usual).any()]
    is_within_days = 0 < usual < DAY / 2
    if is_within_days and len(running) == 1:
        return readings[running[0]], (
            f"Read the dates in {name} with the {_ORDER_WORDS[running[0]]}, since only then does the clock run on "
            f"past midnight. To settle day and month yourself, say {fix}"
        )
    # If a gap lies between any two days, their order is all that counts.
    ranks = [np.argsort(times[known], kind="stable") for times in readings.values()]
    if not differ.any() or (is_within_days and not running and np.all(np.equal(ranks, ranks[0]))):
        return first, f"Day and month cannot be told apart: {doubt}. The steps are the same either way"
    row = int(known[differ.argmax() + 1])
    raise UwcqlError(f"day and month cannot be told apart: {doubt}, which matters at {place(row)}. Say {fix}.")
