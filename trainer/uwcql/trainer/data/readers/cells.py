"""A table's cells as numbers, with errors that name the cell."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError

Doubles = NDArray[np.float64]
# Turns a cell's index in its batch into words for an error, such as "line 12".
Place = Callable[[int], str]

_TRUE, _FALSE = pa.array(["true", "yes"]), pa.array(["false", "no"])
# Anything below this rounds to a finite float32. That includes 3.4028235e38, the greatest float32 as it is printed.
_OVERFLOW = 2.0**128 - 2.0**103
_MAY_GROUP_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"


class CellReader:
    """Converts one table's cells to numbers. They may have decimal points or decimal commas, but not both."""

    def __init__(self, usual_mark: str = ".") -> None:
        # The marks known to be decimal ones. The other may group thousands, until a number shows that it does not.
        self._decimal_marks = {usual_mark}
        self._examples: dict[str, str] = {}

    def numbers(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        cells = _plain(cells)
        check_filled(cells, name, place)
        if pa.types.is_string(cells.type):
            values = self._from_text(cells, name, place)
        elif any(
            is_kind(cells.type)
            for is_kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
        ):
            values = cells.cast(pa.float64(), safe=False).to_numpy()
        else:
            raise UwcqlError(
                f"the column {name} holds {cells.type}. uwcql needs one number in each cell, not lists or images."
            )
        if (bad := np.flatnonzero(~(np.abs(values) < _OVERFLOW))).size:
            raise UwcqlError(
                f"{place(int(bad[0]))}, column {name} has {values[bad[0]]}. Repair it, or end the episode before it."
            )
        return values

    def flags(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        if pa.types.is_string((cells := _plain(cells)).type):
            words = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
            cells = pc.if_else(pc.is_in(words, _TRUE), "1", pc.if_else(pc.is_in(words, _FALSE), "0", words))
        values = CellReader().numbers(cells, name, place)  # a new reader: a flag's 1.0 must not set the decimal mark
        if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
            raise UwcqlError(
                f"{place(int(odd[0]))}, column {name} has {values[odd[0]]:g}, where only 0, 1, true or false can stand."
            )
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
        for mark in ".,":
            is_settled = mark in self._examples and mark in self._decimal_marks
            if not is_settled and mark.encode() in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
                self._note_mark(mark, cells, name, place)
        text = pc.replace_substring(cells, ",", ".") if "," in self._examples else cells
        values = _parsed(text)
        if (
            values is None
            and (values := _parsed(text := pc.replace_substring(pc.utf8_trim_whitespace(text), "\N{MINUS SIGN}", "-")))
            is None
        ):
            at = bisect_left(range(len(text)), True, key=lambda last: _parsed(text[: last + 1]) is None)
            found = f"has {cells[at].as_py()[:40]!r}, which is not a number" if text[at].as_py() else "is empty"
            raise UwcqlError(f"{place(at)}, column {name} {found}.")
        return values

    def _note_mark(self, mark: str, cells: pa.Array, name: str, place: Place) -> None:
        has_mark = pc.match_substring(cells, mark)
        if (at := pc.index(has_mark, True).as_py()) >= 0:
            self._examples.setdefault(mark, f"{cells[at].as_py()[:40]!r} in {place(at)}, column {name}")
            if not pc.all(pc.match_substring_regex(cells.filter(has_mark), _MAY_GROUP_THOUSANDS)).as_py():
                self._decimal_marks.add(mark)


def check_filled(cells: pa.Array, name: str, place: Place) -> None:
    if cells.null_count:
        raise UwcqlError(f"{place(pc.index(cells.is_null(), True).as_py())}, column {name} is empty.")


def _plain(cells: pa.Array) -> pa.Array:
    """The cells with any dictionary encoding undone, and any text as Arrow's ordinary string type."""
    if pa.types.is_dictionary(cells.type):
        return _plain(_plain(cells.dictionary).take(cells.indices))
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def _parsed(text: pa.Array) -> Doubles | None:
    try:
        values: Doubles = text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return values
