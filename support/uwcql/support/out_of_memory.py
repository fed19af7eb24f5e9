"""Telling when memory has run out, which each library reports in its own way."""

import errno
import re

from uwcql.protos.errors import UwcqlError, first_line

# The words of torch, onnxruntime, HDF5 and the system, whose errors have no class of their own.
_WORDS = re.compile(
    r"(can't|cannot|failed to|unable to) allocate (memory|buffer)|out of memory|bad_alloc|memory allocation failed"
    r"|failed to launch worker thread",  # Arrow, with no room for the thread's stack
    re.IGNORECASE,
)


def lack_of_memory(error: BaseException | None) -> BaseException | None:
    """The error that says so, if `error` is one or was raised from one."""
    if error is None:
        return None
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return error
    # Our own errors quote the user's names and cells, which may hold any words.
    if not isinstance(error, UwcqlError) and _WORDS.search(str(error)):
        return error
    return lack_of_memory(error.__cause__)


def unless_out_of_memory(error: BaseException) -> None:
    """For a reader that is about to blame its file: raises MemoryError if that is the real cause."""
    if cause := lack_of_memory(error):
        raise MemoryError(first_line(cause)) from error
