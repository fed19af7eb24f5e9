"""The episodes that `uwcql serve --record` saved. They have no rewards, so they serve only to calibrate."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Flags, Floats, as_floats
from uwcql.support.out_of_memory import raise_if_out_of_memory
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.readers.npy_stream import NpyStream
from uwcql.trainer.data.steps import Piece
from uwcql.trainer.data.windows import pasts_of

_OBSERVATIONS, _ACTIONS, _NAMES = _ENTRIES = "observations.npy", "actions.npy", "observation_names.npy"


def recorded_files(folder: Path) -> list[str]:
    """The names of the recordings in `folder`. Names take far less memory than paths do."""
    return sorted(path.name for path in folder.glob("*.npz"))


def is_recording(path: Path) -> bool:
    """Whether `path` is an archive of just a recording's arrays. Any other NumPy archive is taken for a dataset."""
    if not zipfile.is_zipfile(path):
        return False
    with _opened(path) as archive:
        return set(archive.namelist()) == set(_ENTRIES)


def recorded_length(path: Path) -> int:
    """A recording's number of steps, read from a header alone."""
    with _opened(path) as archive:
        shape = NpyStream(archive, _ACTIONS).shape
        if len(shape) != 2 or not math.prod(shape):
            raise ValueError(f"its actions have the shape {shape}")
        return shape[0]


class RecordedSteps:
    """The last `lengths` steps of each file, with the observations in the order of the policy that `card` describes."""

    def __init__(self, name: str, folder: Path, files: Sequence[str], lengths: NDArray[np.int64], card: ModelCard):
        self._folder, self._files = folder, [files[index] for index in np.flatnonzero(lengths).tolist()]
        self._sensors, self._action_size, self._history = card.observation_names[:], card.action_size, card.history
        self.name, self.episodes, self.terminals = name, Episodes(lengths[lengths > 0]), np.zeros(lengths.sum(), bool)

    def pieces(self, wanted: Flags, rows: int) -> Iterator[Piece]:
        by_file = (wanted[start:end] for start, end in zip(self.episodes.starts, self.episodes.ends, strict=True))
        parts = (
            part
            for file, flags in zip(self._files, by_file, strict=True)
            if flags.any()
            for part in self._read(self._folder / file, flags, rows)
        )
        return _joined(parts, rows)

    def _read(self, path: Path, wanted: Flags, rows: int) -> Iterator[Piece]:
        with _opened(path) as archive:
            observations, actions, named = (NpyStream(archive, entry) for entry in _ENTRIES)
            names, (steps, action_size) = named.read(named.shape[0]).tolist(), actions.shape
            if observations.shape != (steps + 1, len(names)):
                raise ValueError(f"its arrays have the shapes {observations.shape} and {actions.shape}")
            if sorted(names) != sorted(self._sensors) or action_size != self._action_size:
                raise _OtherPolicyError(
                    f"{path} was recorded from a policy with other sensors or actions: it has {', '.join(names)[:300]}."
                )
            columns = {name: column for column, name in enumerate(names)}
            order = [columns[name] for name in self._sensors]
            seen, skipped = _finite_rows(observations, 1).take(order, 1), steps - len(wanted)
            applied, history = np.empty((0, action_size), np.float32), self._history
            for start in range(0, steps, rows):
                carried = min(history, start)  # the steps before this piece that its pasts reach
                seen = np.concatenate([seen[-1 - carried :], _finite_rows(observations, rows).take(order, 1)])
                applied = np.concatenate([applied[len(applied) - carried :], _finite_rows(actions, rows)])
                first, end = (max(0, step - skipped) for step in (start, start + rows))
                if (kept := np.flatnonzero(wanted[first:end]) + first + skipped - start + carried).size:
                    yield Piece(seen[kept], applied[kept], seen[kept + 1], pasts_of(seen, applied, kept, history))


class _OtherPolicyError(UwcqlError):
    """A recording is not damaged, but comes from a policy with other sensors or actions."""


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except _OtherPolicyError:
            raise
        except Exception as error:  # a damaged archive raises errors of every kind
            raise_if_out_of_memory(error)
            raise UwcqlError(
                f"{path} is not an episode that `uwcql serve --record` saved: {first_line(error)}"
            ) from error


def _finite_rows(array: NpyStream, count: int) -> Floats:
    start, values = array.position, as_floats(array.read(count), array.name)
    if not (finite := np.isfinite(values)).all():
        row, column = np.argwhere(~finite)[0]
        raise ValueError(f"{array.name} has {values[row, column]} at row {start + row}, column {column}.")
    return values


def _joined(parts: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """Join small parts into pieces of up to `rows` steps, since each piece costs a fixed time."""
    waiting, count = list[Piece](), 0
    for part in parts:
        if count + len(part.actions) > rows:
            yield Piece(*map(np.concatenate, zip(*waiting, strict=True)))
            waiting, count = [], 0
        waiting.append(part)
        count += len(part.actions)
    if waiting:
        yield Piece(*map(np.concatenate, zip(*waiting, strict=True)))
