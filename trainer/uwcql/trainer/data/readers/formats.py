"""Which reader a file, a folder or data in memory goes to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers import lerobot, minari_folder, tables
from uwcql.trainer.data.readers.hdf5_files import read_hdf5
from uwcql.trainer.data.readers.numpy_arrays import read_mapping, read_npz
from uwcql.trainer.data.readers.recordings import is_recording, recorded_files
from uwcql.trainer.data.reading import Reading


def read_format(place: Any, name_in_memory: str, reading: Reading) -> Log:
    if isinstance(place, Mapping):
        return read_mapping(place, name_in_memory, reading)
    if not isinstance(place, Path):
        return tables.read_frame(place, name_in_memory, reading)
    if folder := minari_folder.data_folder(place):
        return minari_folder.read_minari(folder)
    if folder := lerobot.root_folder(place):
        return lerobot.read_lerobot(folder, reading)
    if place.is_dir():
        if recorded_files(place):
            raise UwcqlError("it holds recorded episodes, which have no rewards. They serve `uwcql calibrate`.")
        raise UwcqlError(
            "it has neither data/metadata.json nor meta/info.json, so it is not a Minari dataset or a LeRobot one."
        )
    if h5py.is_hdf5(place):
        return read_hdf5(place, reading)
    if place.suffix.lower() == ".npz":
        if is_recording(place):
            raise UwcqlError("it is a recorded episode, which has no rewards. It serves `uwcql calibrate`.")
        return read_npz(place, reading)
    if place.suffix.lower() in (".parquet", ".pq"):
        return tables.read_parquet(place, reading)
    return tables.read_csv(place, reading)
