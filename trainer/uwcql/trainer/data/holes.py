"""Where a log has no reading: a hole, which readers give as NaN, or a sentinel that stands in for one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.columns import matching
from uwcql.trainer.data.episodes import Integers
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.reductions import by_column
from uwcql.trainer.data.sentinels import action_sentinels, reward_sentinels, sentinels_by_column
from uwcql.trainer.data.wording import counted

_NO_ROWS, _NO_SENTINELS = np.empty(0, np.int64), np.empty(0, np.float32)
# Shared among the columns, though each gets at least one.
_PLACES_LISTED = 4


@dataclass(frozen=True)
class Column:
    """One column of a log. A sensor has two: as each step starts, and as it ends."""

    name: str
    values: NDArray[np.floating]
    sentinels: Floats
    has_holes: bool
    start: Column | None = None  # of a next observation: the same sensor as the step starts

    @cached_property
    def hole_rows(self) -> Integers:
        return np.flatnonzero(np.isnan(self.values)) if self.has_holes else _NO_ROWS

    @cached_property
    def sentinel_rows(self) -> Integers:
        if not self.sentinels.size:
            return _NO_ROWS
        return np.flatnonzero(np.isin(self.values.astype(np.float32, copy=False), self.sentinels))

    def readings(self) -> NDArray[np.floating]:
        """The values, with NaN for the sentinels too."""
        if not self.sentinels.size:
            return self.values
        values = self.values.copy()
        values[self.sentinel_rows] = np.nan
        return values

    def own(self, rows: Integers) -> Integers:
        """Those of `rows` whose reading is no repeat. Most come twice: as one step's end, and as the next's start."""
        if self.start is None:
            return rows
        values, starts = self.values[rows], self.start.values
        for other in (starts[rows], starts.take(rows + 1, mode="wrap")):
            is_new = (values != other) & ~(np.isnan(values) & np.isnan(other))
            rows = np.where(is_new, rows, -1)
        return rows[rows >= 0]


def columns_of(log: Log, reward_inputs: Mapping[str, NDArray[np.floating]], trusted: Sequence[str]) -> list[Column]:
    """The observations, next observations, actions and `reward_inputs`, in that order."""
    rows, sensors = log.rows, log.sensor_names()
    for pattern in trusted:
        if not matching([*sensors, *rows.named_actions(), log.reward_name, *reward_inputs], [pattern]):
            raise UwcqlError(f"it has no observation, action or reward {pattern!r} to trust.")

    def split(table: NDArray[np.floating], names: Sequence[str], sentinels: Mapping[int, Floats]) -> list[Column]:
        found = {index: sentinels[index] for index in sentinels.keys() - matching(names, trusted)}
        has_holes = np.isnan(by_column(np.maximum, table))
        return [
            Column(name, table[:, index], found.get(index, _NO_SENTINELS), has_holes[index])
            for index, name in enumerate(names)
        ]

    in_sensors = sentinels_by_column(rows.observations, rows.next_observations)
    starts = split(rows.observations, sensors, in_sensors)
    ends = zip(split(rows.next_observations, sensors, in_sensors), log.next_sensor_names(), starts, strict=True)
    columns = [*starts, *(replace(end, name=name, start=start) for end, name, start in ends)]
    columns += split(rows.actions, rows.named_actions(), action_sentinels(rows.actions))
    for name, values in reward_inputs.items():
        short = values.astype(np.float32, copy=False)
        if log.is_reward(name):
            sentinels = {0: reward_sentinels(short, rows.terminals, rows.episodes.last_rows)}
        else:
            sentinels = sentinels_by_column(short[:, None])
        columns += split(values[:, None], [name], sentinels)
    return columns


def flags_of(rows: Sequence[Integers], length: int) -> Flags:
    flags = np.zeros(length, bool)
    for some in rows:
        flags[some] = True
    return flags


def hole_findings(columns: Sequence[Column], place: Callable[[int], str]) -> list[str]:
    """Words on each column that has holes, the worst first."""
    found = [(column.name, rows) for column in columns if (rows := column.own(column.hole_rows)).size]
    found.sort(key=lambda each: -len(each[1]))
    most = max(1, _PLACES_LISTED // max(1, len(found)))
    return [f"{name} has {len(rows):,} ({_places(rows, place, most)})" for name, rows in found]


def _places(rows: Integers, place: Callable[[int], str], most: int) -> str:
    """The first `most` runs of consecutive rows."""
    breaks = np.flatnonzero(np.diff(rows) > 1)
    firsts, lasts = rows[np.r_[0, breaks + 1][:most]], rows[np.r_[breaks, -1][:most]]
    runs = [
        place(first) if first == last else f"{place(first)} to {place(last)}"
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)
    ]
    return ", ".join(runs) + ", ..." * (len(breaks) >= most)


def sentinel_findings(columns: Sequence[Column]) -> Iterator[str]:
    """Words on each sentinel of each column. A sensor's two columns count as one."""
    found: dict[str, list[Floats]] = {}
    for column in columns:
        values = column.values[column.own(column.sentinel_rows)].astype(np.float32)
        found.setdefault((column.start or column).name, []).append(values)
    for name, parts in found.items():
        for value, count in zip(*np.unique(np.concatenate(parts), return_counts=True), strict=True):
            yield f"{name} has {value:.7g} in {counted(count, 'row')}"
