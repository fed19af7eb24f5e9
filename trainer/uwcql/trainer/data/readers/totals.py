"""Leaving out the rows of totals and averages that people add to a table, since those are not steps."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Some rows of a table, and those rows' numbers.
Batch = tuple[pa.RecordBatch, np.ndarray]

FOOTER_ROWS = 10
# A label that comes again within this many rows is data and marks no total: a mode called "max", say.
COMPARED_ROWS = 1000
_STATISTIC = re.compile(
    r"((grand|overall|column) )?(totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|count|std|std? ?dev|overall"
    r"|summe|gesamt|mittelwert|somme|moyenne|suma|promedio|totale)( ?\(.*\))?[.: ]*",
    re.IGNORECASE,
)
_SUBTOTAL = r"(?i)^(.*\s)?(sub-?)?total:?\s*$"
# A spreadsheet may show a sum with only two decimals, or four digits.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.005, 1e-3


class Totals:
    """Finds rows of totals by their labels or, where those are missing or in another language, by their sums."""

    def __init__(self, measured: Sequence[int], episode: int | None, row_word: str) -> None:
        """`measured` lists the batches' columns of observations, actions and reward. `episode` is that of the ids."""
        self._measured, self._episode, self._row_word = measured, episode, row_word
        self._sums, self._sizes = dict.fromkeys(measured, 0.0), dict.fromkeys(measured, 0.0)
        self._left_out: list[int] = []

    def count(self, column: int, values: np.ndarray) -> None:
        """Add to a column's running sum. The reader passes in the values it parsed, so no cell is parsed twice."""
        if column in self._sums:
            self._sums[column] += np.nansum(values)
            self._sizes[column] = np.fmax.reduce(np.abs(values), initial=self._sizes[column])

    def without(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches without their rows of totals. The last rows are held back until the table ends."""
        held: deque[Batch] = deque()
        for batch in batches:
            held.append(self._without_subtotals(*batch))
            while sum(len(numbers) for _, numbers in held) - len(held[0][1]) >= COMPARED_ROWS:
                yield held.popleft()
        if held:
            last = pa.Table.from_batches([rows for rows, _ in held])
            numbers = np.concatenate([numbers for _, numbers in held])
            start = max(0, len(last) - FOOTER_ROWS)
            yield from _batches_between(last, numbers, 0, start)
            end = start + self._steps_among(last.slice(start), last.slice(max(0, start - COMPARED_ROWS)))
            yield from _batches_between(last, numbers, start, end)
            self._left_out += numbers[end:].tolist()

    def notes(self) -> Iterator[str]:
        if self._left_out:
            more = f", and {len(self._left_out) - 1} more like it" * (len(self._left_out) > 1)
            yield f"Left out {self._row_word} {min(self._left_out)}, which sums up other rows{more}"

    def _without_subtotals(self, rows: pa.RecordBatch, numbers: np.ndarray) -> Batch:
        """The batch without its subtotals, such as the "3 Total" that a spreadsheet puts under episode 3."""
        if self._episode is None or not holds_text(rows.column(self._episode).type):
            return rows, numbers
        labels = rows.column(self._episode).cast(pa.string())
        distinct = labels.unique()
        if not len(subtotals := distinct.filter(pc.match_substring_regex(distinct, _SUBTOTAL))):
            return rows, numbers
        found = pc.is_in(labels, subtotals).to_numpy(zero_copy_only=False)
        repeats = np.flatnonzero(found[1:] & pc.equal(labels[1:], labels[:-1]).fill_null(False).to_numpy(False))
        found &= ~pc.is_in(labels, labels.take(repeats)).to_numpy(zero_copy_only=False)  # a repeat is an episode's id
        self._left_out += numbers[found].tolist()
        return rows.filter(~found), numbers[~found]

    def _steps_among(self, footer: pa.Table, compared: pa.Table) -> int:
        """How many rows of `footer` are steps; totals follow them. A label counts only if unique in `compared`."""
        is_total = np.zeros(len(footer), bool)
        for cells in (cells for cells in compared.columns if holds_text(cells.type)):
            words = [*map(_text, cells.to_pylist())]
            is_total |= [
                bool(_STATISTIC.fullmatch(word)) and words.count(word) == 1
                for word in words[len(words) - len(footer) :]
            ]
        values = np.array([[*map(_number, footer.column(index).to_pylist())] for index in self._measured]).T
        sums, sizes = np.array([*self._sums.values()]), np.array([*self._sizes.values()])
        for index, row in enumerate(values):
            is_total[index] |= _is_sum(row, sums, sizes)
            if not is_total[index]:
                sums, sizes = sums + np.nan_to_num(row), np.fmax(sizes, np.abs(row))
        return int(np.flatnonzero(~is_total).max(initial=-1)) + 1


def _is_sum(row: np.ndarray, sums: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether `row` equals the columns' `sums`, and in some column far exceeds the greatest magnitude in `sizes`.

    A step can equal the sums by chance, but then it is seldom far larger than all other steps.
    """
    filled = np.isfinite(row)
    is_larger = np.abs(row) > 1.5 * sizes + _ABSOLUTE_TOLERANCE
    return bool(np.allclose(row[filled], sums[filled], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE) and is_larger.any())


def _batches_between(table: pa.Table, numbers: np.ndarray, start: int, end: int) -> Iterator[Batch]:
    for rows in table.slice(start, end - start).to_batches():
        yield rows, numbers[start : (start := start + len(rows))]


def holds_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())


def _text(cell: Any) -> str:
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _number(cell: Any) -> float:
    try:
        number = float(_text(cell).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
    return number if abs(number) <= float(np.finfo(np.float32).max) else math.nan
