"""Which reader a file, a folder or data in memory goes to."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.dataset import check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers import minari_folder, tables
from uwcql.trainer.data.readers.flat_arrays import read_mapping
from uwcql.trainer.data.readers.hdf5_files import read_hdf5
from uwcql.trainer.data.readers.recordings import recorded_files
from uwcql.trainer.data.reading import Reading

# Each observation value may come twice, as float64.
_NPZ_BYTES_A_VALUE = 16


def read_format(place: Any, name_in_memory: str, reading: Reading) -> Log:
    if isinstance(place, Mapping):
        return read_mapping(place, name_in_memory, reading)
    if not isinstance(place, Path):
        return tables.read_frame(place, name_in_memory, reading)
    if folder := minari_folder.data_folder(place):
        return minari_folder.read_minari(folder)
    if place.is_dir():
        if recorded_files(place):
            raise UwcqlError("it holds recorded episodes, which have no rewards. They serve `uwcql calibrate`.")
        raise UwcqlError("it has no data/metadata.json, so it is not a Minari dataset.")
    if h5py.is_hdf5(place):
        return read_hdf5(place, reading)
    if place.suffix.lower() == ".npz":
        with zipfile.ZipFile(place) as archive:
            check_size(sum(entry.file_size for entry in archive.infolist()) // _NPZ_BYTES_A_VALUE)
        with np.load(place) as arrays:
            return read_mapping(arrays, place.stem, reading)
    if place.suffix.lower() in (".parquet", ".pq"):
        return tables.read_parquet(place, reading)
    return tables.read_csv(place, reading)
