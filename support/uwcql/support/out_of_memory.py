"""Telling when memory has run out, which each library reports in its own way."""

import errno
import re

from uwcql.protos.errors import UwcqlError, first_line

# How torch, onnxruntime, HDF5 and the system say that memory ran out. Their errors have no class for it.
_OUT_OF_MEMORY_TEXT = re.compile(
    r"(can't|cannot|failed to|unable to) allocate (memory|buffer)|out of memory|bad_alloc|memory allocation failed"
    r"|failed to launch worker thread",  # Arrow, with no room for the thread's stack
    re.IGNORECASE,
)


def out_of_memory_cause(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error among `error` and its chain of causes, or None if there is none."""
    if error is None:
        return None
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return error
    # Our own errors quote the user's names and cells, which may hold any words.
    if not isinstance(error, UwcqlError) and _OUT_OF_MEMORY_TEXT.search(str(error)):
        return error
    return out_of_memory_cause(error.__cause__)


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise MemoryError if memory caused `error`. Call it before reporting an error as the fault of a file."""
    if cause := out_of_memory_cause(error):
        raise MemoryError(first_line(cause)) from error
