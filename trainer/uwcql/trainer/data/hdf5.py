"""A guard for HDF5 files, which can name other files as the place of their arrays."""

from pathlib import Path

import h5py
from h5py import h5d, h5l, h5o

from uwcql.protos.errors import UwcqlError


def check_self_contained(path: Path) -> None:
    """Reading such an array would copy a file that the user never named into the run folder."""
    with h5py.File(path, "r") as file:

        def outside_name(name: bytes, link: h5l.LinkInfo) -> bytes | None:
            if link.type == h5l.TYPE_HARD and isinstance(target := h5o.open(file.id, name), h5d.DatasetID):
                storage = target.get_create_plist()
                return name if storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL else None
            return name if link.type == h5l.TYPE_EXTERNAL else None

        # The low-level interface, since a Minari file has several arrays for each of its thousands of episodes.
        if name := file.id.links.visit(outside_name, info=True):
            raise UwcqlError(
                f"its array {name.decode(errors='replace')} is stored in another file. Copy it into this one."
            )
