"""The settings that a user gives: typed ones, over those of a TOML file or of an earlier policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uwcql.evaluator.environments import import_environment
from uwcql.protos.policy_file import verified_card
from uwcql.support import defaults
from uwcql.trainer.data.policy_data import policy_reading
from uwcql.trainer.data.sources import Source
from uwcql.trainer.settings.parsing import read_settings

FORMAT_KEY = "format_version"


def given_settings(
    config: str | Path | Mapping[str, Any] | None, typed: dict[str, Any], source: Source | None = None
) -> dict[str, Any]:
    """The settings of `config`, with those of `typed` that are not None over them.

    Only a `typed` environment may name a package to import, since `config` may be someone else's file.
    """
    source = defaults.BUILTIN_DATASET if source is None else source
    given = _stored_settings(Path(config), source) if isinstance(config, str | Path) else dict(config or {})
    given.pop(FORMAT_KEY, None)  # so that a run's own config.toml can start another run
    given |= {name: value for name, value in typed.items() if value is not None}
    if typed.get("env"):
        given["env"] = import_environment(typed["env"])
    if isinstance(sources := given.get("dataset"), list | tuple):
        given["dataset"] = _absolute(sources[0]) if len(sources) == 1 else [*map(_absolute, sources)]
    elif sources is not None:
        given["dataset"] = _absolute(sources)
    return given


def _stored_settings(path: Path, source: Source) -> dict[str, Any]:
    """Those of a TOML file or, from a policy file, its history and how to read `source` as its own data was read."""
    if path.suffix.lower() != ".onnx":
        return read_settings(path)
    card = verified_card(path.read_bytes(), path)
    reading = policy_reading(source, card)
    return {
        "columns": reading.columns,
        "reward": reading.reward,
        "continuous": card.continuous,
        "history": card.history,
    }


def _absolute(source: object) -> object:
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    return str(path.resolve() if source and path.exists() else source)
