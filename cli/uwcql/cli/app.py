"""The Typer application, with all its commands.

Each command parses, calls the library and prints. It imports the library only then, to keep `--help` quick.
"""

import logging
import os
import signal
from typing import Annotated

import typer
from typer import Option

from uwcql.cli.collecting import collect
from uwcql.cli.evaluating import estimate, evaluate
from uwcql.cli.exporting import calibrate, export
from uwcql.cli.inspecting import inspect, report
from uwcql.cli.serving import health, serve
from uwcql.cli.training import demo, sweep, train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, train, export, serve, evaluate, inspect, report, estimate, calibrate, collect, sweep, health):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("uwcql"))
        raise typer.Exit


@app.callback()
def _set_up(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train a policy offline, serve it over gRPC, and get an uncertainty score with every action."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own log would repeat our errors
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C, cleaning up
    logging.basicConfig(format="%(message)s")
    logging.getLogger("uwcql").setLevel(logging.INFO)
