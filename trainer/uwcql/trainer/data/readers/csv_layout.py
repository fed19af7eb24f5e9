"""Finding the separator and the header of a table in text, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import MEASURED, REQUIRED, USUAL_NAMES, Given, matching
from uwcql.trainer.data.readers.cells import is_number


class Dialect(NamedTuple):
    """Where blanks align the columns, `padding` matches those between two cells, and a tab takes their place."""

    separator: str
    padding: bytes | None = None

    def unpadded(self, text: bytes) -> bytes:
        if not self.padding:
            return text
        return re.sub(self.padding, b"\t", b"".join(line.strip(b" \t") + b"\n" for line in text.splitlines()))

    def cells(self, line: str) -> list[str]:
        line = self.unpadded(line.encode()).decode()
        cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=self.separator != " "), [])
        return [cell.replace("\t", " ") for cell in cells] if self.padding else cells

    @property
    def is_blank(self) -> bool:
        return self.separator == " " or bool(self.padding)


# Of those that fit a file equally well, the first is taken.
_DIALECTS = [
    *map(Dialect, ",;\t| "),
    Dialect("\t", rb"[ \t]{2,}"),  # names and cells may have spaces in them
    Dialect("\t", rb"[ \t]+"),
    Dialect("\t", rb"[ \t]+(?![ \t]|\d\d?:\d\d|[AP]M\b)"),  # a date and its time are one cell
]


class Layout(NamedTuple):
    """The rows begin after `skipped_lines`."""

    dialect: Dialect
    header: list[str]
    skipped_lines: int


def find_layout(lines: Sequence[str], given: Given, repairs: bool) -> Layout:
    if repairs and not any(name.startswith("#") for names in given.values() for name in names):
        lines = [re.sub(r"^#\s*(?=[^\W\d])", "", line) for line in lines]  # NumPy writes a header as a comment
    tables = {dialect: [dialect.cells(line) for line in lines] for dialect in _DIALECTS}
    return _by_names(tables, given) or _by_numbers(tables, given)


def positional_name(index: int) -> str:
    return f"column_{index + 1}"


def _by_names(tables: Mapping[Dialect, list[list[str]]], given: Given) -> Layout | None:
    """The layout, if a line has the names that are wanted."""
    candidates = []
    for dialect, rows in tables.items():
        for number, cells in enumerate(rows, 1):
            if len(cells) < 2 or (number > 1 and all(map(is_number, cells))) or (dialect.is_blank and "" in cells):
                continue
            if (roles := _count_roles(cells, given, MEASURED)) >= len(REQUIRED):
                fits = [len(row) == len(cells) for row in rows[number:] if any(map(str.strip, row))]
                share = sum(fits) / len(fits) if fits else 1
                likeness = share > 0.5, roles, not dialect.is_blank, dialect.is_blank * share, _count_words(cells)
                candidates.append((likeness, Layout(dialect, cells, number)))
    return max(candidates, key=lambda each: each[0])[1] if candidates else None


def _by_numbers(tables: Mapping[Dialect, list[list[str]]], given: Given) -> Layout:
    """The layout that gives the most numbers. A header is a line of words above them, and there may be none."""
    counts = {dialect: [sum(map(is_number, cells)) for cells in rows] for dialect, rows in tables.items()}

    def fit(dialect: Dialect) -> tuple[int, int, int]:
        cells_among_numbers = sum(map(len, compress(tables[dialect], counts[dialect])))
        return sum(counts[dialect]), -cells_among_numbers, sum(len(cells) > 1 for cells in tables[dialect])

    dialect = max(tables, key=fit)
    rows, numbers = tables[dialect], counts[dialect]
    if not any(numbers):
        lines = [Layout(each, cells, at) for each in tables for at, cells in enumerate(tables[each], 1)]
        return max(lines, key=lambda line: (not line.dialect.is_blank, _count_words(line.header)))
    ((width, _),) = Counter(len(cells) for cells, count in zip(rows, numbers, strict=True) if count).most_common(1)
    fitting = [at for at, cells in enumerate(rows) if len(cells) == width]
    most = max(numbers[at] for at in fitting)
    first = next(at for at in fitting if 2 * numbers[at] >= most)
    if width > 2 and rows[first] in ([*map(str, range(start, start + width))] for start in (0, 1)):
        return Layout(dialect, rows[first], first + 1)  # a data frame with no names numbers its columns
    if above := [at for at in range(first) if len(rows[at]) >= width and 2 * _count_words(rows[at]) > width]:
        at = max(above, key=lambda at: (len(rows[at]) == width, _count_words(rows[at])))
        return Layout(dialect, rows[at], at + 1)
    header = [*map(positional_name, range(width))]
    if _count_roles(header, given, REQUIRED) < len(REQUIRED):
        raise UwcqlError(
            f"it has no header, so its columns are called column_1 to {header[-1]}. "
            "Give each its role, as in --column obs=column_1,column_2 --column action=column_3."
        )
    return Layout(dialect, header, first)


def _count_roles(cells: Sequence[str], given: Given, roles: Sequence[str]) -> int:
    return sum(bool(matching(cells, given.get(role, USUAL_NAMES[role]))) for role in roles)


def _count_words(cells: Sequence[str]) -> int:
    return sum(bool(re.match(r"\s*[^\W\d]", cell)) for cell in cells)
