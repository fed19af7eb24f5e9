"""Tables with a row for each step: CSV, Parquet and data frames."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import h5py
import pyarrow as pa
import pyarrow.parquet

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.arrow_columns import ArrowColumns, holds_lists
from uwcql.trainer.data.readers.cells import CellReader
from uwcql.trainer.data.readers.csv_file import CsvFile
from uwcql.trainer.data.readers.table_reader import TableReader
from uwcql.trainer.data.readers.totals import Batch
from uwcql.trainer.data.reading import Reading

# So many rows show how long the lists in a column are.
_PEEKED_ROWS = 1000


class Frame(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def is_table(source: object) -> bool:
    if not isinstance(source, str | Path):
        return not isinstance(source, Mapping)
    path = Path(source).expanduser()
    return path.is_file() and path.suffix.lower() not in (".npz", ".json") and not h5py.is_hdf5(path)


def read_csv(path: Path, reading: Reading) -> Log:
    file = CsvFile(path, reading)
    table = TableReader(file.header, reading, "line", CellReader("," if file.separator == ";" else "."), file.dated)
    return table.read(_ahead(file.batches(table.wanted)), path.name.split(".")[0] or path.name)


def read_parquet(path: Path, reading: Reading) -> Log:
    with pyarrow.parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        lists = [field.name for field in schema if holds_lists(field.type)]
        columns = ArrowColumns(schema, next(file.iter_batches(_PEEKED_ROWS, columns=lists), None) if lists else None)
        table = _arrow_table(columns, reading)
        table.check_size(file.metadata.num_rows)
        names = [schema.names[index] for index in columns.needed(table.wanted)]
        stored = (batch.select(names) for batch in file.iter_batches(columns=names))
        return table.read(_ahead(columns.batches(stored, table.wanted)), path.stem)


def read_frame(frame: Frame, name: str, reading: Reading) -> Log:
    if not hasattr(frame, "__arrow_c_stream__"):
        raise UwcqlError(f"it is a {type(frame).__name__}. Give a path, a dict of arrays or a data frame.")
    reader = pa.RecordBatchReader.from_stream(frame)
    filled = filter(len, reader)
    first = [*islice(filled, 1)]
    columns = ArrowColumns(reader.schema, next(iter(first), None))
    table = _arrow_table(columns, reading)
    needed = columns.needed(table.wanted)
    return table.read(columns.batches((batch.select(needed) for batch in chain(first, filled)), table.wanted), name)


def _arrow_table(columns: ArrowColumns, reading: Reading) -> TableReader:
    reading = replace(reading, columns=columns.spelled_out(reading.columns))
    return TableReader(columns.header, reading, "row", CellReader(), columns.dated)


def _ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield the batches, while another thread reads the next."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while batch := coming.result():
            coming = reader.submit(next, batches, None)
            yield batch
