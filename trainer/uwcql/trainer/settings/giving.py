"""The settings that a user gives: typed ones, over those of a TOML file or of an earlier policy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uwcql.evaluator.environments import import_environment
from uwcql.protos.policy_file import verified_card
from uwcql.support import defaults
from uwcql.trainer.data.policy_data import policy_reading
from uwcql.trainer.data.sources import Source
from uwcql.trainer.settings.parsing import FORMAT_KEY, read_settings
from uwcql.trainer.settings.stating import stated_settings, with_limits_added

Config = str | Path | Mapping[str, Any]


def given_settings(
    config: Config | Sequence[Config] | None, typed: dict[str, Any], source: Source | None = None
) -> dict[str, Any]:
    """The settings of each `config` in turn, with those of `typed` that are not None over them.

    Only a `typed` environment may name a package to import, since `config` may be someone else's file.
    """
    given, typed = dict[str, Any](), {name: value for name, value in typed.items() if value is not None}
    for each in [config] if isinstance(config, str | Path | Mapping) else config or ():
        if isinstance(each, Mapping):
            given |= each
        elif Path(each).suffix.lower() != ".onnx":
            given |= read_settings(Path(each))
        else:
            inherited = _policy_settings(Path(each), typed, defaults.BUILTIN_DATASET if source is None else source)
            given = with_limits_added(given, inherited)
            typed = typed | {"columns": given["columns"]}
    given.pop(FORMAT_KEY, None)  # so that a run's own config.toml can start another run
    given = with_limits_added(given, typed)
    if typed.get("env"):
        given["env"] = import_environment(typed["env"])
    if isinstance(sources := given.get("dataset"), list | tuple):
        given["dataset"] = _absolute(sources[0]) if len(sources) == 1 else [*map(_absolute, sources)]
    elif sources is not None:
        given["dataset"] = _absolute(sources)
    return given


def _policy_settings(path: Path, typed: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """A policy's algorithm, history and limits, and how to read `source` as its data was, under `typed` columns."""
    card = verified_card(path.read_bytes(), path)
    reading = policy_reading(source, card, typed.get("columns"), typed.get("reward"))
    settings = {"columns": reading.columns, "reward": reading.reward, "continuous": card.continuous}
    recipe = (
        {}
        if typed.keys() & {"algo", "preset"}
        else {"algo": card.training.algorithm, "preset": card.training.preset or None}
    )
    return {**settings, **recipe, "history": card.history, **stated_settings(card)}


def _absolute(source: object) -> object:
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    return str(path.resolve() if source and path.exists() else source)
