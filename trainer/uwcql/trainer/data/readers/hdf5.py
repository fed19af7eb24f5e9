"""Reading the arrays of an HDF5 file."""

import math
from collections.abc import Iterable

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


def join_episodes(episodes: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Lay the arrays that all episodes have end to end, with `timeouts` on each one's last row."""
    parts, values = [], 0
    for episode in episodes:
        check_size(values := values + episode["observations"].size + episode["actions"].size)
        parts.append(episode | {"timeouts": np.arange(len(episode["actions"]))[::-1] == 0})
    if not parts:
        raise UwcqlError("it has no episodes.")
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in shared}
