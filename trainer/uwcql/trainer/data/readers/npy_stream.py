"""One array of a NumPy archive, read some rows at a time. `np.load` can only read all of it."""

import functools
import io
import math
import zipfile
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


class NpyStream:
    def __init__(self, archive: zipfile.ZipFile, entry: str) -> None:
        self._file, self.name, self.position = archive.open(entry), entry.removesuffix(".npy"), 0
        version = npy.read_magic(self._file)
        size = self._file.read(2 if version == (1, 0) else 4)
        self.shape, by_column, self._dtype = _parse_header(
            size + self._file.read(int.from_bytes(size, "little")), version
        )
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if self._file.tell() + self.shape[0] * self._row_bytes != archive.getinfo(entry).file_size:
            raise ValueError(f"the size of {self.name} does not match its shape {self.shape}")
        # An array stored by column cannot be read by rows, so it is read whole. The server never writes one.
        self._whole = np.ndarray(self.shape, self._dtype, self._file.read(), order="F") if by_column else None

    def read(self, count: int) -> NDArray[Any]:
        """The next rows, or as many as are left."""
        start, self.position = self.position, min(self.position + count, self.shape[0])
        if self._whole is not None:
            return self._whole[start : self.position]
        values = np.frombuffer(self._file.read((self.position - start) * self._row_bytes), self._dtype)
        return values.reshape(-1, *self.shape[1:])


# Parsing a header takes longer than reading a short episode, and most headers in a folder are the same.
@functools.lru_cache(1024)
def _parse_header(header: bytes, version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = parse(io.BytesIO(header))
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    return shape, by_column, dtype
