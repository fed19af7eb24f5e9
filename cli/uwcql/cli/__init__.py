"""The `uwcql` command."""

from uwcql.cli.app import app


def main() -> None:
    app(prog_name="uwcql")
