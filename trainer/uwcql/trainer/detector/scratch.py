"""Rows of float32 that wait on disk between passes. The files are gone once closed, even if the process is killed."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from uwcql.protos.tensors import Floats


class RowFile:
    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self._width = file, width

    def append(self, rows: Floats) -> None:
        self._file.write(rows.tobytes())

    def pieces(self, rows: int) -> Iterator[tuple[slice, Floats]]:
        """All that was appended, `rows` at a time, each piece with its place among all the rows."""
        start = self._file.seek(0)
        while content := self._file.read(4 * self._width * rows):
            values = np.frombuffer(content, np.float32).reshape(-1, self._width)
            yield slice(start, start + len(values)), values
            start += len(values)


@contextmanager
def row_file(folder: Path, width: int) -> Iterator[RowFile]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield RowFile(file, width)


def by_columns(pieces: Iterable[Floats], rows: int, width: int, folder: Path) -> Iterator[Floats]:
    """Take a table of `rows` rows in pieces of some rows each, and give it back in blocks of `width` whole columns."""
    with tempfile.TemporaryFile(dir=folder) as file:
        written = 0
        for piece in pieces:
            for first in range(0, piece.shape[1], width):
                tile = piece[:, first : first + width]
                file.seek(4 * (first * rows + written * tile.shape[1]))
                file.write(tile.tobytes())
            written += len(piece)
        file.seek(0)
        while content := file.read(4 * rows * width):
            yield np.frombuffer(content, np.float32).reshape(rows, -1)
