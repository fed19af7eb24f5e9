"""Episodes that are read a piece at a time, so that memory does not grow with their steps."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.windows import Windows


class Piece(NamedTuple):
    observations: Floats
    actions: Floats
    next_observations: Floats
    pasts: Floats  # of the observations


class Steps(Protocol):
    """Episodes that lie end to end. `terminals` has a flag for each step, as a dataset's has."""

    name: str
    episodes: Episodes
    terminals: Flags

    def pieces(self, wanted: Flags, rows: int) -> Iterator[Piece]:
        """The `wanted` steps in order, about `rows` at a time."""


class DatasetSteps:
    """The `chosen` steps of a dataset, or all, without a copy of them."""

    def __init__(self, dataset: Dataset, history: int, chosen: Flags | None = None) -> None:
        self._dataset, self._windows = dataset, Windows(dataset, history)
        chosen = np.ones(len(dataset.terminals), bool) if chosen is None else chosen
        self._places = np.flatnonzero(chosen)
        self.name, self.terminals = dataset.name, dataset.terminals[self._places]
        self.episodes = dataset.episodes.select(chosen)

    def pieces(self, wanted: Flags, rows: int) -> Iterator[Piece]:
        places = self._places[wanted]
        for start in range(0, len(places), rows):
            some, data = places[start : start + rows], self._dataset
            yield Piece(
                data.observations[some], data.actions[some], data.next_observations[some], self._windows.before(some)
            )
