"""Where each episode starts and ends, among steps that lie end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.tensors import Flags

Integers = NDArray[np.int64]


class Episodes:
    """Episode i has the rows from `starts[i]` up to, but not including, `ends[i]`. It may have none."""

    def __init__(self, lengths: Integers) -> None:
        self.lengths = lengths
        self.ends: Integers = lengths.cumsum()
        self.starts: Integers = self.ends - lengths
        self.last_rows: Integers = self.ends - 1

    @classmethod
    def ending_at(cls, is_last: Flags) -> Episodes:
        """From a flag on each episode's last row. Rows after the last flag belong to none."""
        return cls(np.diff(np.flatnonzero(is_last), prepend=-1))

    def per_step[Value: np.generic](self, values: NDArray[Value]) -> NDArray[Value]:
        """From a value for each episode to a value for each of its steps."""
        return values.repeat(self.lengths)

    def ages(self) -> Integers:
        """For each step, how many steps of its episode came before it."""
        return np.arange(self.lengths.sum()) - self.per_step(self.starts)

    def sums(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """From a value for each step to their sum for each episode."""
        sums, has_steps = np.zeros(len(self.lengths)), self.lengths > 0
        sums[has_steps] = np.add.reduceat(values, self.starts[has_steps], dtype=np.float64)
        return sums

    def counts(self, rows: Flags) -> Integers:
        """How many of the flagged steps each episode has."""
        return np.diff(np.searchsorted(np.flatnonzero(rows), self.ends), prepend=0)

    def select(self, rows: Flags) -> Episodes:
        """The episodes that are left, each with a step or more, if only the flagged steps are kept."""
        lengths = self.counts(rows)
        return Episodes(lengths[lengths > 0])
