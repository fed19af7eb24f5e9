"""The rows of a table in text, as people, spreadsheets and loggers save one."""

import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.readers.cells import looks_like_a_time
from uwcql.trainer.data.readers.csv_layout import find_layout, positional_name
from uwcql.trainer.data.reading import Reading

MAX_BYTES = 24 * 10**9
# The header must lie within this many lines and bytes of the start.
HEAD_LINES, HEAD_BYTES = 100, 2**20
BLOCK_BYTES = 2**22


class CsvFile:
    def __init__(self, path: Path, reading: Reading) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise UwcqlError(f"it has {path.stat().st_size:,} bytes, and the limit for a CSV file is {MAX_BYTES:,}.")
        self._path = path
        with pa.input_stream(path) as stream:  # this also unpacks a .gz
            lines = stream.read(HEAD_BYTES).splitlines()[:HEAD_LINES]
        if not lines:
            raise UwcqlError("it is empty.")
        head = [_text(line, number) for number, line in enumerate(lines, 1)]
        self._dialect, self.header, self._skipped_lines = find_layout(head, reading.columns, reading.repairs)
        self.separator = self._dialect.separator
        rows = [self._dialect.cells(line) for line in head[self._skipped_lines :]]
        dated = {at for row in rows for at, cell in enumerate(row[: len(self.header)]) if looks_like_a_time(cell)}
        for at, name in enumerate(self.header):  # a data frame's index has no name, and is often its clock
            if not name.strip() and (at in dated or positional_name(at) in reading.columns.get("time", [])):
                self.header[at] = positional_name(at)
        self.dated = [self.header[at].strip() for at in dated]

    def batches(self, wanted: Sequence[int]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield batches of rows, with each row's line number. Blank rows are left out.

        The `wanted` columns come first, as text, and the others follow as bytes.
        """
        misfits: list[Any] = []

        def on_misfit(row: Any) -> str:
            misfits.append(row)
            return "error" if row.text.strip(f'{self.separator} \t"') else "skip"

        names = [str(index) for index in range(len(self.header))]
        others = sorted(set(range(len(names))) - set(wanted))
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._skipped_lines, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        )
        line = self._skipped_lines + 1
        try:
            for batch in self._parsed(*options):
                skipped = [row.number for row in misfits if row.number >= line]
                lines = np.setdiff1d(np.arange(line, line + len(batch) + len(skipped)), skipped, assume_unique=True)[
                    : len(batch)
                ]
                line = lines[-1] + 1 if len(batch) else line
                misfits[:] = [row for row in misfits if row.number >= line]
                self._check_quotes(batch, lines)
                if pc.any(_is_blank(batch.column(0))).as_py():
                    filled = pc.invert(reduce(pc.and_, map(_is_blank, batch.columns)))
                    batch, lines = batch.filter(filled), lines[filled.to_numpy(zero_copy_only=False)]
                columns = [batch.column(index).cast(pa.string()) for index in wanted]
                yield pa.record_batch(columns + batch.select(others).columns, [*map(str, [*wanted, *others])]), lines
        except pa.ArrowInvalid as error:
            if misfits and "Expected" in str(error):
                row = misfits[-1]
                raise UwcqlError(
                    f"line {row.number} has {row.actual_columns} cells, but the header has {row.expected_columns}. "
                    "The file may be cut short, or a cell may hold the separator."
                ) from None
            if "straddling" in str(error):
                raise UwcqlError(f"a quotation mark after line {line} is never closed.") from None
            if not re.match("Empty CSV|Could not skip", str(error)):  # these mean a header with no rows
                raise

    def _parsed(self, *options: Any) -> Iterator[pa.RecordBatch]:
        if not self._dialect.padding:
            yield from pyarrow.csv.open_csv(self._path, *options)
            return
        # Arrow takes one character for a separator, so it reads a copy that has no padding.
        with tempfile.TemporaryDirectory() as folder:
            with (
                io.BufferedReader(pa.input_stream(self._path)) as padded,
                (path := Path(folder, "rows")).open("wb") as copy,
            ):
                while lines := padded.readlines(BLOCK_BYTES):
                    copy.write(self._dialect.unpadded(b"".join(lines)))
            yield from pyarrow.csv.open_csv(path, *options)

    def _check_quotes(self, batch: pa.RecordBatch, lines: np.ndarray) -> None:
        """Raise if a cell holds a whole row, as when a quotation mark that is never closed swallows the next rows."""
        whole_row = rf"[\r\n]([^\r\n]*?[{self.separator}]){{{min(len(self.header) - 1, 20)}}}"
        for name, cells in zip(self.header, batch.columns, strict=True):
            content = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
            if (b"\n" in content or b"\r" in content) and (
                at := pc.index(pc.match_substring_regex(cells, whole_row), True).as_py()
            ) >= 0:
                raise UwcqlError(f"line {lines[at]}, column {name} opens a quotation mark that it does not close.")


def _is_blank(cells: pa.Array) -> pa.Array:
    return pc.match_substring_regex(cells, r"^\s*$")


def _text(line: bytes, number: int) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UwcqlError(
            f"line {number} is not UTF-8 text. Save a table as UTF-8 CSV or as .parquet; arrays go in .npz or HDF5."
        ) from None
