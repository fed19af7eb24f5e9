"""Reading one array of an HDF5 file."""

import math

import h5py
import numpy as np
from h5py import h5d, h5s

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.dataset import check_size


def read_array(file: h5py.File, name: str) -> np.ndarray:
    """Read a whole array, and refuse one that is stored in another file.

    It uses h5py's low-level interface, which is several times faster on a Minari file's many small arrays.
    """
    stored = h5d.open(file.id, name.encode())
    storage = stored.get_create_plist()
    # HDF5 can name any other file as an array's place, and its content would end up in the run folder.
    if stored.fileno != file.id.fileno or storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL:
        raise UwcqlError(f"its array {name} is stored in another file. Copy it into this one.")
    shape = stored.shape
    check_size(math.prod(shape))
    array = np.empty(shape, stored.dtype)
    stored.read(h5s.ALL, h5s.ALL, array)
    return array
