"""Some of a table's rows, in some order, with ways to compare each with the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, SupportsIndex

import numpy as np

from uwcql.protos.tensors import Doubles, Flags
from uwcql.trainer.data.columns import FLAGS, MEASURED
from uwcql.trainer.data.readers.cells import Place

# The roles that say where a row belongs.
MARKS = ("episode", "step", "time", *FLAGS)
_PLACES_LISTED = 3
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class OrderedRows:
    """`columns` has the whole table by role, with one value a row for each of `MARKS`. `indices` picks the rows."""

    columns: Mapping[str, np.ndarray]
    names: Mapping[str, Sequence[str]]
    place_in_table: Place
    indices: np.ndarray
    # Flags the table's rows that lack one of the `MARKS`, if any does.
    is_unplaced: Flags | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, role: str) -> np.ndarray:
        values: np.ndarray = self.columns[role].take(self.indices, axis=0)
        return values

    def has(self, *roles: str) -> bool:
        return self.columns.keys() >= set(roles)

    def name(self, role: str) -> str:
        return " and ".join(self.names[role])

    def pick(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, indices=self.indices[chosen])

    def sorted_by(self, *roles: str) -> Self:
        """The first role counts most, and ties keep their order. A role that the table lacks is passed over."""
        keys = [self[role] for role in reversed(roles) if self.has(role)]
        is_sorted = all((key[1:] >= key[:-1]).all() for key in keys)
        return self if is_sorted else self.pick(np.lexsort(keys))

    def place(self, index: SupportsIndex) -> str:
        return self.place_in_table(int(self.indices[index]))

    def places(self, flagged: Flags) -> str:
        found = np.flatnonzero(flagged)
        return ", ".join(map(self.place, found[:_PLACES_LISTED])) + ", ..." * (len(found) > _PLACES_LISTED)

    def marked_ends(self) -> Flags:
        """Flags the rows that end an episode by its id or, if there are no ids, by a flag."""
        if self.has("episode"):
            return np.asarray(np.diff(self["episode"], append=-1) != 0)
        ends = np.zeros(len(self), bool)
        ends[-1] = True
        for role in filter(self.has, FLAGS):
            ends |= self[role] > 0
        return ends

    def is_one_run(self) -> bool:
        """Whether a clock or a count runs through all the rows, and nothing but its gaps tells episodes apart."""
        order = next(filter(self.has, ("time", "step")), None)
        if order is None or self.has("episode") or self.marked_ends()[:-1].any():
            return False
        marks = self[order]
        return bool((marks[1:] >= marks[:-1]).all() or np.count_nonzero(marks == marks[0]) == 1)  # no restart from 0

    def strides(self, role: str) -> Doubles:
        """From each row to the next, and NaN at an episode's marked end."""
        strides: Doubles = np.diff(self[role], append=np.nan)
        strides[self.marked_ends()] = np.nan
        return strides

    def before_unplaced(self) -> Flags:
        """Flags the rows whose successor may have been one of the unplaced."""
        if self.is_unplaced is None:
            return np.zeros(len(self), bool)
        passed = self.is_unplaced.cumsum()[self.indices]
        skipped = np.abs(np.diff(passed, append=passed[-1]))
        if self.has("time") or self.has("step"):  # these show a missing row themselves, unless they are coarse
            skipped *= np.abs(np.diff(self.indices, append=0)) == skipped + 1
        return np.asarray((skipped > 0) & ~self.marked_ends())

    def copied(self, strides: Doubles) -> Flags:
        """Flags the rows that the next one repeats, with a stride of 0 and the same readings."""
        tied = np.flatnonzero(strides == 0)
        for role in filter(self.has, MEASURED):
            one, other = self.pick(tied)[role], self.pick(tied + 1)[role]
            tied = tied[((one == other) | (np.isnan(one) & np.isnan(other))).all(axis=1)]
        is_copied = np.zeros(len(self), bool)
        is_copied[tied] = True
        return is_copied

    def roughness(self, lag: int = 1) -> float:
        """How far the observations move from a row to the one `lag` later, as a share of their spread."""
        seen = np.ma.masked_invalid(self.pick(slice(_SAMPLE_ROWS))["obs"].astype(np.float64))
        return float(np.ma.filled((np.abs(seen[lag:] - seen[:-lag]) / seen.std(axis=0)).mean(), 0))
