"""Dates and times in text. One cell shows a format, and Arrow then reads every cell that has it."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uwcql.protos.tensors import Doubles

MINUTE, HOUR, DAY = 60, 3600, 86_400
# `strptime` puts a time with no date on the first day of 1900, and takes a year of two digits for one of four.
_YEAR_1900, _YEAR_1000 = -2_208_988_800, -30_610_224_000
_ZONE_HOURS = {
    **dict.fromkeys(("Z", "UTC", "GMT", "WET"), 0),
    **dict.fromkeys(("BST", "WEST", "CET", "MEZ"), 1),
    **dict.fromkeys(("CEST", "MESZ", "EET"), 2),
    **{"EEST": 3, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
_TIME_ENDING = (
    r"(?:[.,:](?P<fraction>\d{1,18}))?(?P<half>\s*(?i:[ap]m))?"
    r"(?P<zone>\s*\(?(?P<name>[A-Z]{1,5})?(?P<offset>[+-]\d\d?(?::?\d\d)?)?\)?(?:\s*[A-Z]{3,5}|\[[\w/+-]+\])?)"
)
# A time has colons. Only after a date can it do with points, dashes or nothing.
_TIMES = [
    re.compile(rf"{before}(?P<hour>{hour})(?P<mark>{mark}){field}(?P<seconds>(?P=mark){field})?{_TIME_ENDING}{after}")
    for before, hour, field, mark, after in [
        (r"(?<!\d)", r"\d\d?|^\d{3,5}", r"\d\d?", ":", ""),
        (r"(?<=\d[\sT_])", r"\d\d?", r"\d\d?", "[.-]", r"\s*$"),
        (r"(?:(?<=^\d{8})|(?<=^\d{8}[\sT_]))", r"\d\d", r"\d\d", "", r"\s*$"),
    ]
]
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_FIELD = re.compile(rf"^\d{{4}}|\d\d(?<=^\d{{6}})|\d+|{_MONTH}", re.IGNORECASE)
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
_TIME_MARK = "\0"


class DateFormat(NamedTuple):
    """How some of a column's cells are written.

    Attributes:
        pattern: for `strptime`. That knows neither fractions nor zones' names, so a zone stands in it as plain text.
        fraction: where in a cell the digits of a fraction of a second lie.
        shift: the seconds to add, for the zone.
        resolution: in seconds, the finest field that is written, fractions aside.
    """

    pattern: str
    fraction: tuple[int, int] | None
    shift: int
    resolution: int
    has_zone: bool
    needs_order: bool

    @property
    def has_date(self) -> bool:
        return "%d" in self.pattern

    def seconds(self, cells: pa.Array) -> Doubles:
        """The seconds since 1970, or since midnight if there is no date. A cell in another format gives NaN."""
        fractions: Doubles | float = 0.0
        if self.fraction:
            digits = pc.utf8_slice_codeunits(cells, *self.fraction)
            digits = pc.if_else(pc.ascii_is_decimal(digits), digits, None)
            fractions = _doubles(digits) / 10.0 ** _doubles(pc.binary_length(digits))
            cells = pc.utf8_replace_slice(cells, *self.fraction, "")
        whole = _doubles(pc.strptime(cells, self.pattern, "s", error_is_null=True).cast(pa.int64()))
        return np.where(whole < _YEAR_1000, np.nan, whole + self.shift + fractions)


def format_of(cell: str, order: str) -> DateFormat | None:
    """The format of `cell`, if it looks like a date or a time. `order`, such as "dmy", counts where it shows none."""
    time = min(filter(None, (pattern.search(cell) for pattern in _TIMES)), key=re.Match.start, default=None)
    date = cell[: time.start()] + _TIME_MARK + cell[time.end() :] if time else cell
    fields = _DATE_FIELD.findall(date)
    if len(fields) != 3 and (fields or not time):
        return None
    if re.search(r"[^\W\d_T年月日]|%", _WEEKDAY.sub("", _DATE_FIELD.sub("", date))):
        return None  # an unknown word may change the meaning, as "p.m." does
    shown = _shown_order(fields)
    directives = (_directive(role, field) for role, field in zip(shown or order, fields, strict=False))
    pattern = _WEEKDAY.sub("%a", _DATE_FIELD.sub(lambda _: next(directives), date))
    if not time:
        return DateFormat(pattern, None, 0, DAY, has_zone=False, needs_order=not shown)
    if time["fraction"] and not time["seconds"]:
        return None  # a spreadsheet has hidden the hours
    offset, hours = _zone_seconds(time["name"], time["offset"]), int(time["hour"])
    # `strptime` knows neither the 24:00 that ends a day, nor the hours of a long run.
    is_past_a_day = hours == 24 or (hours > 24 and not fields and bool(time["seconds"]))
    clock = [
        time["hour"] if is_past_a_day else "%I" if time["half"] else "%H",
        time["mark"] + "%M",
        time["mark"] + "%S" if time["seconds"] else "",
        cell[time.start("fraction") - 1] if time["fraction"] else "",
        time["half"][:-2] + "%p" if time["half"] else "",
        time["zone"],
    ]
    return DateFormat(
        pattern.replace(_TIME_MARK, "".join(clock)),
        time.span("fraction") if time["fraction"] else None,
        HOUR * hours * is_past_a_day - (offset or 0) - (0 if fields else _YEAR_1900),
        1 if time["seconds"] else MINUTE,
        has_zone=offset is not None,
        needs_order=not shown,
    )


def _shown_order(fields: list[str]) -> str | None:
    """The order of day, month and year, if a long year or a month's name gives it away."""
    if fields and fields[0].isalpha():
        return "mdy"
    if not fields or len(fields[0]) == 4:
        return "ymd"
    return "dmy" if fields[1].isalpha() else None


def _directive(role: str, field: str) -> str:
    if role == "y":
        return "%Y" if len(field) == 4 else "%y"
    return "%b" if role == "m" and field.isalpha() else f"%{role}"


def _zone_seconds(name: str | None, offset: str | None) -> int | None:
    if not offset:
        return HOUR * _ZONE_HOURS[name] if name in _ZONE_HOURS else None
    digits = offset[1:].replace(":", "")
    hours, minutes = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
    return int(offset[0] + "1") * (HOUR * hours + MINUTE * minutes)


def _doubles(cells: pa.Array) -> Doubles:
    values: Doubles = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values
