"""Turning a user's mistake into a line or two and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from uwcql.protos.errors import UwcqlError

INTERRUPTED = 130


@contextmanager
def explained(extra: str | None = None) -> Iterator[None]:
    """Wraps a command that needs the packages of `extra`."""
    try:
        yield
    except UwcqlError as error:
        _exit(f"Error: {error}")
    except OSError as error:
        _exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        _exit(f'Error: this command needs {error.name}. Install it with: pip install "uwcql[{extra}]"')
    except KeyboardInterrupt as interruption:
        _exit(str(interruption) or "Stopped.", INTERRUPTED)


def _exit(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)
