"""From batches of a table's cells, whatever its format, to a log."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import DATES, FLAGS, MEASURED, assign_roles, formula_columns
from uwcql.trainer.data.dataset import check_size
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.arranging import arranged
from uwcql.trainer.data.readers.cells import CellReader, Place, flags
from uwcql.trainer.data.readers.episode_ids import episode_numbers
from uwcql.trainer.data.readers.first_rows import clock_hint, without_units
from uwcql.trainer.data.readers.flat_arrays import check_precision, from_arrays
from uwcql.trainer.data.readers.ordered_rows import MARKS, OrderedRows
from uwcql.trainer.data.readers.stamps import Clock, ClockReader
from uwcql.trainer.data.readers.totals import Batch, Totals
from uwcql.trainer.data.reading import Reading

logger = logging.getLogger(__name__)

_ARRAY_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}
# Read like a role: the columns that only the reward formula uses.
_FORMULA = "formula"


class TableReader:
    """Reads one table. Each batch has the `wanted` columns, then any that could label a total."""

    def __init__(
        self, header: Sequence[str], reading: Reading, row_word: str, cells: CellReader, dated: Sequence[str]
    ) -> None:
        """`dated` names the columns that hold dates or times."""
        self._reading, self._row_word, self._cells = reading, row_word, cells
        roles = assign_roles(header, {**reading.columns, "reward": []} if reading.reward else reading.columns)
        self._names = {role: tuple(header[index].strip() for index in indices) for role, indices in roles.items()}
        if reading.reward and (others := formula_columns(header, roles, Formula(reading.reward).names)):
            roles[_FORMULA], self._names[_FORMULA] = [*others.values()], tuple(others)
        self.wanted = [index for indices in roles.values() for index in indices]
        self._flag_columns = {index for role in FLAGS for index in roles.get(role, [])}
        if unused := [name.strip() for index, name in enumerate(header) if index not in self.wanted and name.strip()]:
            logger.info("Leaving out the columns %s", ascii(unused[:20]))
        is_ordered = "time" in reading.columns or "step" in roles
        self._notes = [] if is_ordered else [*clock_hint(unused, [name for name in unused if name in dated])]
        by_column = [role for role, indices in roles.items() for _ in indices]
        measured = [column for column, role in enumerate(by_column) if role in MEASURED]
        self._numeric = [column for column, role in enumerate(by_column) if role not in ("episode", *FLAGS)]
        self._totals = Totals(measured, by_column.index("episode") if "episode" in roles else None, row_word)
        self._clock = ClockReader(self._names.get("time", ()), cells, reading.columns.get(DATES, []))

    def check_size(self, rows: int) -> None:
        check_size(rows * (len(self._names["obs"]) + len(self._names["action"])))

    def read(self, batches: Iterable[Batch], name: str) -> Log:
        reading = self._reading
        if reading.repairs:
            batches = self._totals.without(without_units(batches, self._numeric, self._row_word, self._notes))
        columns, numbers = self._convert(batches)
        clock = self._clock.finish(self._place(numbers)) if "time" in self._names else None
        columns |= {"time": clock.times} if clock else {}
        table = OrderedRows(columns, self._names, self._place(numbers, clock), np.arange(len(numbers)))
        rows, ends, period, notes = arranged(table, clock, reading.repairs)
        if not np.array_equal(rows.indices, table.indices):
            for role in columns.keys() & {*_ARRAY_NAMES, _FORMULA}:  # one at a time, so that only one is held twice
                columns[role] = rows[role]
        if "terminated" not in columns:
            logger.info("There is no `terminated` column, so no episode is taken to end in a fall or a goal.")
        arrays = {ours: columns.pop(role) for role, ours in _ARRAY_NAMES.items() if role in columns}
        log = from_arrays(
            arrays if ends is None else arrays | {"timeouts": ends},
            name,
            reading,
            is_placed=ends is not None and any(map(rows.has, ("episode", "step", "time"))),
            observation_names=self._names["obs"],
            action_names=self._names["action"],
            next_observation_names=self._names.get("next_obs", ()),
            period=period,
        )
        is_one_run = ends is not None and rows.is_one_run() and len(log.rows.episode_lengths) == ends.sum()
        return replace(
            log,
            rows=replace(log.rows, is_one_run=bool(is_one_run)),
            first_time=clock.origin + float(np.nanmin(clock.times)) if clock else None,
            reward_name=self._names.get("reward", [log.reward_name])[0],
            notes=(*self._notes, *self._totals.notes(), *notes, *log.notes),
            place=rows.place,
            other_columns={name: columns[_FORMULA][:, at] for at, name in enumerate(self._names.get(_FORMULA, ()))},
        )

    def _convert(self, batches: Iterable[Batch]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """An array for each role but the clock's, and the rows' numbers."""
        parts: defaultdict[str, list[Any]] = defaultdict(list)
        extremes, rows = [], 0
        for batch, numbers in batches:
            if not len(batch):
                continue
            self.check_size(rows := rows + len(batch))
            parts["numbers"].append(numbers)
            columns, place = enumerate(batch.columns), self._place(numbers)
            for role, names in self._names.items():
                if role == "time":
                    self._clock.add([next(columns)[1] for _ in names], place)
                elif role == "episode":
                    parts[role].append(next(columns)[1].cast(pa.string()))
                else:
                    values = np.stack([self._numbers(*next(columns), name, place) for name in names])
                    if role == "obs":
                        extremes += [np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)]
                    kind = np.float64 if role in ("step", _FORMULA) else np.float32
                    parts[role].append((values[0] if role in MARKS else values.T).astype(kind, order="C"))
        if not rows:
            raise UwcqlError("it has no rows.")
        self._cells.finish()
        check_precision(np.array(extremes), self._names["obs"])
        if "episode" in parts:
            parts["episode"] = [episode_numbers(pa.chunked_array(parts["episode"]), self._reading.repairs)]
        joined = {role: np.concatenate(parts.pop(role)) for role in list(parts)}
        return joined, joined.pop("numbers")

    def _numbers(self, column: int, cells: pa.Array, name: str, place: Place) -> np.ndarray:
        values = (flags if self.wanted[column] in self._flag_columns else self._cells.numbers)(cells, name, place)
        self._totals.count(column, values)
        return values

    def _place(self, numbers: np.ndarray, clock: Clock | None = None) -> Place:
        def place(index: int) -> str:
            date = clock.date(index) if clock else ""
            return f"{self._row_word} {numbers[index]}" + f" at {date}" * bool(date)

        return place
