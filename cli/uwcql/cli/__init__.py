"""The `uwcql` command."""

from uwcql.cli.commands import app


def main() -> None:
    app(prog_name="uwcql")
