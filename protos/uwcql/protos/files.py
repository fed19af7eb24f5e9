"""Writing a file or folder so that a crash leaves the old one or the new one, never a part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uwcql.protos.errors import UwcqlError

STAGING_PREFIX = ".uwcql-partial-"


def is_free(folder: Path) -> bool:
    """Whether `folder` is absent, or holds nothing but what a killed write left."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name.startswith(STAGING_PREFIX) for path in folder.iterdir())


def check_suffix(out: Path, *suffixes: str) -> Path:
    """So that a slip of the hand cannot overwrite a file of another kind."""
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UwcqlError(f"Cannot write {out}: it must be a file whose name ends in {' or '.join(suffixes)}.")
    return out


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it becomes `destination` once the block succeeds."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=destination.parent) as folder:
        path = Path(folder) / destination.name
        yield path
        for written in filter(Path.is_file, [path, *path.rglob("*")]):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        path.replace(destination)
