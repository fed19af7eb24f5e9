"""A table's cells as numbers, with errors that name the cell."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError

Doubles = NDArray[np.float64]
# From a cell's index in its batch to words such as "line 12".
Place = Callable[[int], str]

_TRUE, _FALSE = pa.array(["true", "yes"]), pa.array(["false", "no"])
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


class CellReader:
    """For one table. Its numbers may have decimal points or decimal commas, but not both."""

    def __init__(self, commas_are_decimal: bool = False) -> None:
        self._commas_are_decimal = commas_are_decimal
        self._examples: dict[str, str] = {}

    def numbers(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        check_filled(cells, name, place)
        if _is_text(cells):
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
        if (bad := np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max))).size:
            raise UwcqlError(f"{place(int(bad[0]))}, column {name} has {values[bad[0]]}. Repair or remove that step.")
        return values

    def flags(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        if _is_text(cells):
            words = pc.utf8_lower(pc.utf8_trim_whitespace(cells)).cast(pa.string())
            cells = pc.if_else(pc.is_in(words, _TRUE), "1", pc.if_else(pc.is_in(words, _FALSE), "0", words))
        values = CellReader().numbers(cells, name, place)  # a flag's 1.0 says nothing of how numbers are written
        if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
            raise UwcqlError(
                f"{place(int(odd[0]))}, column {name} has {values[odd[0]]:g}, where only 0, 1, true or false can stand."
            )
        return values

    def finish(self) -> None:
        if len(self._examples) > 1:
            raise UwcqlError(
                f"its numbers have both points ({self._examples['.']}) and commas ({self._examples[',']}), "
                "so one may group thousands. Save it with one decimal mark and no grouping."
            )
        if "," in self._examples and not self._commas_are_decimal:
            raise UwcqlError(
                f"its commas ({self._examples[',']}) could mark decimals or thousands. Save it with decimal points."
            )

    def _from_text(self, cells: pa.Array, name: str, place: Place) -> Doubles:
        for mark in {".", ","} - self._examples.keys():
            if (
                mark.encode() in memoryview(cells.buffers()[2] or b"").tobytes()
                and (at := pc.index(pc.match_substring(cells, mark), True).as_py()) >= 0
            ):
                self._examples[mark] = f"{cells[at].as_py()[:40]!r} in {place(at)}, column {name}"
        text = cells
        if "," in self._examples:
            if not self._commas_are_decimal:
                with_commas = pc.utf8_trim_whitespace(cells.filter(pc.match_substring(cells, ",")))
                self._commas_are_decimal = pc.all(pc.match_substring_regex(with_commas, _THOUSANDS)).as_py() is False
            text = pc.replace_substring(cells, ",", ".")
        values = _parsed(text)
        if values is None and (values := _parsed(text := pc.utf8_trim_whitespace(text))) is None:
            at = bisect_left(range(len(text)), True, key=lambda last: _parsed(text[: last + 1]) is None)
            found = f"has {cells[at].as_py()[:40]!r}, which is not a number" if text[at].as_py() else "is empty"
            raise UwcqlError(f"{place(at)}, column {name} {found}.")
        return values


def check_filled(cells: pa.Array, name: str, place: Place) -> None:
    if cells.null_count:
        raise UwcqlError(f"{place(pc.index(cells.is_null(), True).as_py())}, column {name} is empty.")


def _is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def _parsed(text: pa.Array) -> Doubles | None:
    try:
        values: Doubles = text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return values
