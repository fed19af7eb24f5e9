"""Arrays by name: a dict, or a NumPy archive."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.trainer.data.dataset import check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.array_names import about_unknown_flags, find_arrays
from uwcql.trainer.data.readers.replay_buffer import from_buffer
from uwcql.trainer.data.reading import Reading

# Each observation value may come twice, as float64.
_NPZ_BYTES_A_VALUE = 16


def read_npz(path: Path, reading: Reading) -> Log:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()) // _NPZ_BYTES_A_VALUE)
    with np.load(path) as arrays:
        return read_mapping(arrays, path.stem, reading)


def read_mapping(arrays: Mapping[str, Any], name: str, reading: Reading) -> Log:
    """Read a dict of arrays, which it leaves unchanged, or an open `.npz` file."""
    keys, found = find_arrays(map(str, arrays), reading.repairs), {}
    for ours, key in keys.items():
        try:
            found[ours] = np.asarray(arrays[key])
        except ValueError as error:
            raise UwcqlError(
                f"{key} is not an array of numbers with rows of equal length: {first_line(error)}"
            ) from None
    if "next_observations" in found:
        found["next_observations"] = found["next_observations"].copy()
    log = from_buffer(found, name, reading)
    return replace(log, notes=about_unknown_flags(map(str, arrays), keys) + log.notes)
