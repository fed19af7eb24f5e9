"""Writing a file or folder so that a crash leaves the old one or the new one, never a part."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uwcql.protos.errors import UwcqlError

STAGING_PREFIX = ".uwcql-partial-"
_LOCK_SUFFIX = ".lock"


def is_free(folder: Path) -> bool:
    """Whether `folder` is absent, or holds nothing but what a killed write left."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name.startswith(STAGING_PREFIX) for path in folder.iterdir())


def check_suffix(out: Path, *suffixes: str) -> Path:
    """Return `out` if it has one of the suffixes, or raise, so that a typo cannot overwrite another kind of file."""
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UwcqlError(f"Cannot write {out}: it must be a file whose name ends in {' or '.join(suffixes)}.")
    return out


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it becomes `destination` once the block succeeds.

    A link to a file is itself replaced, since the file that it points to may be an archived one.
    """
    destination = destination.resolve() if destination.is_dir() else destination.absolute()
    clear_leftovers(destination.parent)
    with scratch_folder(destination.parent) as folder:
        path = folder / destination.name
        yield path
        for written in filter(Path.is_file, [path, *path.rglob("*")]):
            flush_to_disk(written)
        path.replace(destination)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent` that lasts as long as the block."""
    parent.mkdir(parents=True, exist_ok=True)
    with _owning(folder := parent / f"{STAGING_PREFIX}{secrets.token_hex(6)}"):
        folder.mkdir()
        yield folder


def clear_leftovers(parent: Path) -> None:
    """Remove the scratch folders of commands that were killed, but not those of running ones."""
    for name in {path.name.removesuffix(_LOCK_SUFFIX) for path in parent.glob(f"{STAGING_PREFIX}*")}:
        # Taking and releasing the lock removes the folder. That fails if it is in use, or another user's.
        with suppress(OSError), _owning(parent / name, seconds=0):
            pass


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def _owning(folder: Path, seconds: float = -1) -> Iterator[None]:
    """Hold a scratch folder's lock for the block, and then remove the folder and the lock file.

    It waits `seconds` for the lock, or for ever if that is negative. The system frees the lock of a killed process.
    """
    from filelock import FileLock  # too slow to import for a server that writes nothing

    lock = folder.with_name(folder.name + _LOCK_SUFFIX)
    held = FileLock(lock).acquire(seconds)
    try:
        with held:
            try:
                yield
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        lock.unlink(missing_ok=True)
