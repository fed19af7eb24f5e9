"""The columns of a Parquet file or a data frame. One that holds lists of numbers becomes a column for each."""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import SINGLE, USUAL_NAMES, matching
from uwcql.trainer.data.readers.cells import holds_numbers
from uwcql.trainer.data.readers.totals import Batch, holds_text

# A longer list is an image or a spectrum.
LONGEST_LIST = 10_000


def holds_lists(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and holds_numbers(kind.value_type)


class ArrowColumns:
    def __init__(self, schema: pa.Schema, first_rows: pa.RecordBatch | None) -> None:
        """`first_rows` shows how long the lists are. It needs only the columns that hold them."""
        self._schema = schema
        self.dated = [field.name.strip() for field in schema if pa.types.is_temporal(field.type)]
        self._lengths: dict[int, int] = {}
        self.header: list[str] = []
        # For each name in the header: its column in the schema, and its position in that column's lists.
        self._origins: list[tuple[int, int | None]] = []
        for column, field in enumerate(schema):
            if (
                holds_lists(field.type)
                and first_rows
                and 0 < (length := _length(first_rows[field.name])) <= LONGEST_LIST
            ):
                self._lengths[column] = length
                self.header += [f"{field.name}_{position}" for position in range(length)]
                self._origins += [(column, position) for position in range(length)]
            else:
                self.header.append(field.name)
                self._origins.append((column, None))

    def spelled_out(self, given: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """The user's columns, with the name of a column of lists replaced by those that it became."""

        def names_for(pattern: str) -> list[str]:
            lists = self._lengths.keys() & matching(self._schema.names, [pattern]) if "*" not in pattern else ()
            names = zip(self.header, self._origins, strict=True)
            return [glob.escape(name) for name, (column, _) in names if column in lists] or [pattern]

        usual = {role: found for role in SINGLE if (found := names_for(USUAL_NAMES[role][0])) != USUAL_NAMES[role]}
        return usual | {role: [name for each in names for name in names_for(each)] for role, names in given.items()}

    def needed(self, wanted: Sequence[int]) -> list[int]:
        """The schema's columns that the `wanted` ones come from, and those of text, which could label a total."""
        names = self._schema.names
        text = [at for at, name in enumerate(names) if names.count(name) == 1 and holds_text(self._schema[at].type)]
        return sorted({*(self._origins[index][0] for index in wanted), *text})

    def batches(self, stored: Iterable[pa.RecordBatch], wanted: Sequence[int]) -> Iterator[Batch]:
        """From batches of the `needed` columns to ones with the `wanted` columns first, and with the rows' numbers."""
        needed, first = self.needed(wanted), 0
        origins = [self._origins[index] for index in wanted]
        origins += [(column, None) for column in sorted({*needed} - {column for column, _ in origins})]
        for batch in stored:
            columns = dict(zip(needed, batch.columns, strict=True))
            for column in columns.keys() & self._lengths:
                columns[column] = self._even(columns[column], column, first)
            cells = [columns[at] if item is None else pc.list_element(columns[at], item) for at, item in origins]
            yield pa.record_batch(cells, [*map(str, range(len(cells)))]), np.arange(first, first := first + len(batch))

    def _even(self, lists: pa.Array, column: int, first_row: int) -> pa.Array:
        """The lists, with null for an empty one. Raises if another has not the length of the first."""
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if (odd := np.flatnonzero((lengths != self._lengths[column]) & (lengths > 0))).size:
            raise UwcqlError(
                f"row {first_row + odd[0]}, column {self._schema[column].name} has a list of {lengths[odd[0]]}, "
                f"but the rows before it have lists of {self._lengths[column]}."
            )
        return lists if lengths.all() else lists.take(pa.array(np.arange(len(lists)), mask=lengths == 0))


def _length(lists: pa.Array) -> int:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return int(next(iter(lengths[lengths > 0]), getattr(lists.type, "list_size", 0)))
