"""Reading settings from TOML, and saying in plain words what is wrong with them."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from uwcql.protos.errors import UwcqlError

MAX_CONFIG_BYTES = 2**16
# A run's own settings file has its format's version under this name.
FORMAT_KEY = "format_version"


def parse_fields[Fields: BaseModel](
    model: type[Fields], settings: Mapping[str, Any], source: Path | None = None
) -> Fields:
    try:
        return model(**settings)
    except ValidationError as error:
        problem = _explain(error, model.model_fields)
        raise UwcqlError(f"{source}: {problem}" if source else problem) from None


def _explain(error: ValidationError, known_names: Iterable[str]) -> str:
    problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")  # a misspelling explains more
    *outer, name = [part for part in problem["loc"] if isinstance(part, str)]
    name = f"max_moves.{name}" if "max_moves" in outer else name
    if problem["type"] == "missing":
        return f"The setting {name} is missing."
    if problem["type"] != "extra_forbidden":
        return (
            f"The setting {name} = {problem['input']!r} is not valid. {problem['msg'].removeprefix('Value error, ')}."
        )
    close = difflib.get_close_matches(name, list(known_names), n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "The manual lists the settings."
    return f"There is no setting {name!r}. {hint}"


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a TOML file. `Batch-Size` is read as `batch_size`."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UwcqlError(f"{path} is too large for a settings file: the limit is {MAX_CONFIG_BYTES} bytes.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UwcqlError(f"{path} is not valid UTF-8 TOML: {error}") from None
    return plain_keys(table, path)


def plain_keys(table: Mapping[str, Any], source: object) -> dict[str, Any]:
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UwcqlError(f"{source} gives one setting twice, in different spellings.")
    return settings
