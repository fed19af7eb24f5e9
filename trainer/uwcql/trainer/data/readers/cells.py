"""A table's cells as numbers, with NaN where there is no reading, and with errors that name the cell."""

import re
import shlex
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Doubles
from uwcql.trainer.data.readers.no_reading import texts_for_no_reading

# Turns a cell's index in its batch into words for an error, such as "line 12".
Place = Callable[[int], str]

_TRUE, _FALSE = pa.array(["true", "yes"]), pa.array(["false", "no"])
# Anything below this rounds to a finite float32. That includes 3.4028235e38, the greatest float32 as it is printed.
_OVERFLOW = 2.0**128 - 2.0**103
_MAY_GROUP_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"

_NUMBER = re.compile(r"\s*[-+\N{MINUS SIGN}]?(\d+\.?|\d*[.,]\d+)([eE][-+]?\d+)?\s*")
_MOST_REMEMBERED = 1000


class CellReader:
    """Converts one table's cells to numbers. They may have decimal points or decimal commas, but not both."""

    def __init__(self, usual_mark: str = ".") -> None:
        # The marks known to be decimal ones. The other may group thousands, until a number shows that it does not.
        self._decimal_marks = {usual_mark}
        self._examples: dict[str, str] = {}
        # The texts that have stood for no reading so far. Looking these up costs far less than matching every cell.
        self._holes: list[str] = []

    def numbers(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        cells = plain(cells)
        if pa.types.is_string(cells.type):
            values = self._from_text(cells, name, place)
        elif holds_numbers(cells.type):
            values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        elif pa.types.is_temporal(cells.type):
            raise UwcqlError(f"the column {name} holds {cells.type}, which is not a number. {_as_clock(name)}")
        else:
            raise UwcqlError(
                f"the column {name} holds {cells.type}. "
                "uwcql needs one number in each cell, or a flat list of them, not images or records."
            )
        if (is_huge := np.abs(values) >= _OVERFLOW).any():
            if (bad := np.flatnonzero(is_huge & np.isfinite(values))).size:
                raise UwcqlError(
                    f"{place(int(bad[0]))}, column {name} has {values[bad[0]]}, which is too large for float32. "
                    "Repair it, or empty the cell."
                )
            values = np.where(is_huge, np.nan, values)
        return values

    def finish(self) -> None:
        """Call after the last cell. Raises if a point or comma that was read as a decimal mark may group thousands."""
        if len(self._examples) > 1:
            raise UwcqlError(
                f"its numbers have both points ({self._examples['.']}) and commas ({self._examples[',']}), "
                "so one may group thousands. Save it with one decimal mark and no grouping."
            )
        if unsure := [example for mark, example in self._examples.items() if mark not in self._decimal_marks]:
            raise UwcqlError(
                f"a number such as {unsure[0]} could mark decimals or thousands. "
                "Save it with commas between cells and decimal points."
            )

    def _from_text(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        cells = _nulled(cells, self._holes)
        text = pc.replace_substring(cells, ",", ".") if "," in self._examples else cells
        if (values := _parsed(text)) is None:
            holes = texts_for_no_reading(cells)
            cells, self._holes = _nulled(cells, holes), [*self._holes, *holes][:_MOST_REMEMBERED]
            text = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")
            values = _parsed(text := pc.replace_substring(text, ",", "."))
        if values is None:
            at = bisect_left(range(len(text)), True, key=lambda last: _parsed(text[: last + 1]) is None)
            cell = cells[at].as_py()[:40]
            raise UwcqlError(f"{place(at)}, column {name} has {cell!r}, which is not a number. {_advice(cell, name)}")
        for mark in ".,":
            is_settled = mark in self._examples and mark in self._decimal_marks
            if not is_settled and mark.encode() in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
                self._note_mark(mark, cells, name, place)
        return values

    def _note_mark(self, mark: str, cells: pa.Array, name: str, place: Place) -> None:
        has_mark = pc.match_substring(cells, mark)
        if (at := pc.index(has_mark, True).as_py()) >= 0:
            self._examples.setdefault(mark, f"{cells[at].as_py()[:40]!r} in {place(at)}, column {name}")
            if not pc.all(pc.match_substring_regex(cells.filter(has_mark), _MAY_GROUP_THOUSANDS)).as_py():
                self._decimal_marks.add(mark)


def flags(cells: pa.Array, name: str, place: Place) -> Doubles:
    if pa.types.is_string((cells := plain(cells)).type):
        distinct = cells.dictionary_encode()
        words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct.dictionary))
        digits = pc.if_else(pc.is_in(words, _TRUE), "1", pc.if_else(pc.is_in(words, _FALSE), "0", words))
        cells = digits.take(distinct.indices)
    values = CellReader().numbers(cells, name, place)  # a new reader: a flag's 1.0 must not set the decimal mark
    if (odd := np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))).size:
        raise UwcqlError(
            f"{place(int(odd[0]))}, column {name} has {values[odd[0]]:g}, where only 0, 1, true or false can stand."
        )
    return values


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def looks_like_a_time(cell: str) -> bool:
    return bool(re.match(r"\s*(.{0,20}\d:\d\d|\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\2\d\d(\d\d)?\b)", cell))


def holds_numbers(kind: pa.DataType) -> bool:
    types = pa.types
    return any(
        test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    )


def _advice(cell: str, name: str) -> str:
    if looks_like_a_time(cell):
        return _as_clock(name)
    if cell.strip() == name:
        return "If several files were pasted together, give them one by one."
    if cell.lstrip().startswith("["):
        return "Give each number of a list its own column, or save the table as Parquet."
    if re.search(r"\d", cell):
        return "Save numbers plain, with no unit and no grouping."
    return "If it means that there was no reading, empty such cells."


def _as_clock(name: str) -> str:
    return f"If it is the clock, say --column {shlex.quote(f'time={name}')}."


def plain(cells: pa.Array) -> pa.Array:
    """The cells with any dictionary encoding undone, and any text as Arrow's ordinary string type."""
    if pa.types.is_dictionary(cells.type):
        return plain(plain(cells.dictionary).take(cells.indices))
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def _nulled(cells: pa.Array, texts: list[str]) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(texts)), None, cells) if texts else cells


def _parsed(text: pa.Array) -> Doubles | None:
    try:
        values: Doubles = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return values
