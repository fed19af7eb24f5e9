"""Turning a user's mistake into a line or two and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support.out_of_memory import out_of_memory_cause

INTERRUPTED = 130


@contextmanager
def reporting_errors(extra: str | None = None) -> Iterator[None]:
    """Turn a command's expected errors, and Ctrl-C, into a message and an exit status.

    `extra` is the pip extra that the command needs, to suggest if a package is missing.
    """
    try:
        yield
    except Exception as error:
        if message := _explanation(error, extra):
            _exit(f"Error: {message}")
        raise
    except KeyboardInterrupt as interruption:
        _exit(str(interruption) or "Stopped.", INTERRUPTED)


def _explanation(error: Exception, extra: str | None) -> str | None:
    if cause := out_of_memory_cause(error):  # checked first: a reader may have reported it as a bad file
        return f"out of memory ({first_line(cause)}). Free some, or use less data or a smaller batch."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, UwcqlError | OSError):
        return str(error) or type(error).__name__
    if isinstance(error, ModuleNotFoundError) and extra:
        return f'this command needs {error.name}. Install it with: pip install "uwcql[{extra}]"'
    return None


def _exit(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)
