"""Tables with a row for each step: CSV, Parquet and data frames."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import REQUIRED, assign_roles
from uwcql.trainer.data.dataset import check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.cells import CellReader, Place, check_filled
from uwcql.trainer.data.readers.csv_file import CsvFile
from uwcql.trainer.data.readers.flat_arrays import OTHER_NAMES, check_precision, from_arrays
from uwcql.trainer.data.readers.totals import Batch, Totals, holds_text
from uwcql.trainer.data.reading import Reading

logger = logging.getLogger(__name__)

# The column names or patterns that the user gave, by role.
Given = Mapping[str, list[str]]
# Each batch has the wanted columns first, and then any others that could label a row of totals.
Batches = Iterable[Batch]
_FLAGS = ("terminated", "truncated")


class Frame(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def is_table(source: object) -> bool:
    if not isinstance(source, str | Path):
        return not isinstance(source, Mapping)
    path = Path(source).expanduser()
    return path.is_file() and path.suffix.lower() not in (".npz", ".json") and not h5py.is_hdf5(path)


def read_csv(path: Path, reading: Reading) -> Log:
    file = CsvFile(path, reading.columns)
    table = _Table(file.header, reading.columns, "line", CellReader("," if file.separator == ";" else "."))
    return table.read(file.batches(table.wanted), path.name.split(".")[0] or path.name, reading)


def read_parquet(path: Path, reading: Reading) -> Log:
    with pyarrow.parquet.ParquetFile(path) as file:
        header = file.schema_arrow.names
        table = _Table(header, reading.columns, "row", CellReader())
        table.check_size(file.metadata.num_rows)
        names = [header[index] for index in table.wanted_and_text(file.schema_arrow)]
        batches = _numbered(batch.select(names) for batch in file.iter_batches(columns=names))
        return table.read(batches, path.stem, reading)


def read_frame(frame: Frame, name: str, reading: Reading) -> Log:
    if not hasattr(frame, "__arrow_c_stream__"):
        raise UwcqlError(f"it is a {type(frame).__name__}. Give a path, a dict of arrays or a data frame.")
    reader = pa.RecordBatchReader.from_stream(frame)
    table = _Table(reader.schema.names, reading.columns, "row", CellReader())
    columns = table.wanted_and_text(reader.schema)
    return table.read(_numbered(batch.select(columns) for batch in reader), name, reading)


def _numbered(batches: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
    first = 0
    for batch in batches:
        yield batch, np.arange(first, first := first + len(batch))


class _Table:
    def __init__(self, header: Sequence[str], given: Given, row_word: str, cells: CellReader) -> None:
        roles = assign_roles(header, given)
        self._names = {role: tuple(header[index].strip() for index in indices) for role, indices in roles.items()}
        self.wanted = [index for indices in roles.values() for index in indices]
        self._row_word, self._cells = row_word, cells
        by_column = [role for role, indices in roles.items() for _ in indices]
        measured = [column for column, role in enumerate(by_column) if role in REQUIRED]
        self._totals = Totals(measured, by_column.index("episode") if "episode" in roles else None, row_word)

    def wanted_and_text(self, schema: pa.Schema) -> list[int]:
        names = schema.names
        text = [index for index, name in enumerate(names) if names.count(name) == 1 and holds_text(schema[index].type)]
        return list(dict.fromkeys([*self.wanted, *text]))

    def check_size(self, rows: int) -> None:
        check_size(rows * (len(self._names["obs"]) + len(self._names["action"])))

    def read(self, batches: Batches, name: str, reading: Reading) -> Log:
        parts = self._convert(self._totals.without(batches) if reading.repairs else batches)
        numbers = np.concatenate(parts.pop("numbers"))
        episodes = _episode_numbers(pa.chunked_array(parts.pop("episode"))) if "episode" in parts else None
        steps = np.concatenate(parts.pop("step")).ravel() if "step" in parts else None
        order = None if episodes is None else np.lexsort([episodes] if steps is None else [steps, episodes])
        rows = slice(None) if order is None or (np.diff(order) > 0).all() else order
        # Join one role's parts at a time, so that only one role is ever in memory twice.
        arrays = {OTHER_NAMES[role]: np.concatenate(parts.pop(role))[rows] for role in list(parts)}
        if "terminals" not in arrays:
            logger.info("There is no `terminated` column, so no episode is taken to end in a fall or a goal.")
            arrays["terminals"] = np.zeros((len(numbers), 1), bool)
        if episodes is None and steps is not None:  # only the flags tell the episodes apart
            flagged = arrays["terminals"].ravel() + np.ravel(arrays.get("timeouts", 0)) > 0
            episodes = flagged.cumsum() - flagged
        if episodes is not None:
            arrays["timeouts"] = self._episode_ends(
                episodes[rows], None if steps is None else steps[rows], numbers[rows], arrays
            )
        log = from_arrays(
            arrays,
            name,
            reading,
            observation_names=self._names["obs"],
            action_names=self._names["action"],
            next_observation_names=self._names.get("next_obs", ()),
        )
        return replace(log, reward_name=self._names["reward"][0])

    def _convert(self, batches: Batches) -> dict[str, list[Any]]:
        parts: defaultdict[str, list[Any]] = defaultdict(list)
        extremes, rows = [], 0
        for batch, numbers in batches:
            if not len(batch):
                continue
            self.check_size(rows := rows + len(batch))
            parts["numbers"].append(numbers)
            columns, place = enumerate(batch.columns), self._place(numbers)
            for role, names in self._names.items():
                if role == "episode":
                    parts[role].append(_episode_labels(next(columns)[1], names[0], place))
                    continue
                values = np.stack([self._numbers(*next(columns), role, name, place) for name in names])
                if role == "obs":
                    extremes += [values.min(axis=1), values.max(axis=1)]
                parts[role].append(values.T.astype(np.float64 if role == "step" else np.float32, order="C"))
        if not rows:
            raise UwcqlError("it has no rows.")
        self._cells.finish()
        check_precision(np.array(extremes), self._names["obs"])
        return parts

    def _numbers(self, column: int, cells: pa.Array, role: str, name: str, place: Place) -> np.ndarray:
        values = (self._cells.flags if role in _FLAGS else self._cells.numbers)(cells, name, place)
        self._totals.count(column, values)
        return values

    def _place(self, numbers: np.ndarray) -> Place:
        return lambda index: f"{self._row_word} {numbers[index]}"

    def _episode_ends(
        self, episodes: np.ndarray, steps: np.ndarray | None, numbers: np.ndarray, arrays: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """A mask of each episode's last row. Raises if the flags or step numbers contradict the episode ids."""
        ends: np.ndarray = np.diff(episodes, append=-1) != 0
        place = self._place(numbers)
        for role in filter(self._names.__contains__, _FLAGS):
            if (early := np.flatnonzero(arrays[OTHER_NAMES[role]].ravel() * ~ends)).size:
                raise UwcqlError(
                    f"{place(early[0])}, column {self._names[role][0]} ends an episode "
                    f"that goes on in {place(early[0] + 1)}. Give each episode an id of its own, and its rows in order."
                )
        if steps is None:
            return ends
        strides = np.where(ends, np.nan, np.diff(steps, append=0))
        if (back := np.flatnonzero(strides <= 0)).size:
            raise UwcqlError(
                f"{place(back[0])} and {place(back[0] + 1)} are of one episode, but the step does not rise. "
                "Give each episode an id of its own."
            )
        # Where steps are counted, a missing one leaves the row before it with no successor.
        if "next_observations" not in arrays and (strides == 1).sum() > (gaps := strides > 1).sum() > 0:
            logger.info(
                "Steps are missing after %s, and %d other places. Episodes are cut there.",
                place(int(gaps.argmax())),
                gaps.sum() - 1,
            )
            ends |= gaps
        return ends


def _episode_labels(cells: pa.Array, name: str, place: Place) -> pa.Array:
    labels = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    check_filled(pc.if_else(pc.is_in(pc.utf8_lower(labels), pa.array(["", "nan"])), None, labels), name, place)
    return labels


def _episode_numbers(labels: pa.ChunkedArray) -> np.ndarray:
    """Each row's episode as a number from 0. They count in the order of the ids, so the rows' order does not matter."""
    distinct = labels.unique()
    keys: list[Any] = distinct.to_pylist()
    # 1 and 1.0 are one id, as a spreadsheet may write either. 1.1 and 1.10 are two.
    if all(re.fullmatch(r"[+-]?\d{1,30}([.,]0*)?", key) for key in keys):
        keys = [int(re.split("[.,]", key)[0]) for key in keys]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.take([ranks[key] for key in keys], np.asarray(pc.index_in(labels, distinct)))
