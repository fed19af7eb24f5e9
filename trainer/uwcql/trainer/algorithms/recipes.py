"""From the settings that a user gives to those of a run, which depend on the algorithm that they choose."""

import importlib
from collections.abc import Mapping
from typing import Any

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.algorithms import ALGOS, NAMES, PRESETS
from uwcql.trainer.algorithms.agent import Algorithm
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.settings.parsing import parse_fields

ALGORITHMS: dict[str, Algorithm] = {
    name: importlib.import_module(f"{__package__}.{name.replace('-', '_')}").ALGORITHM for name in NAMES
}


def algorithms_that_read(setting: str) -> list[str]:
    """The names of the algorithms that list `setting` as their own, or of all if none does."""
    return [name for name, algorithm in ALGORITHMS.items() if algorithm.lists(setting)] or list(ALGORITHMS)


def validated(settings: Mapping[str, Any]) -> TrainConfig:
    """Check `settings`, and fill in the rest from `TrainConfig`'s own defaults, whichever algorithm they choose."""
    config = parse_fields(TrainConfig, settings)
    for name, choices in (("algo", ALGOS), ("preset", PRESETS)):
        if getattr(config, name) not in (None, *choices):
            raise UwcqlError(
                f"The setting {name} = {getattr(config, name)!r} is not valid. "
                f"Choose from {', '.join(map(repr, choices))}."
            )
    return config


def parse_config(settings: Mapping[str, Any]) -> TrainConfig:
    """Check `settings`, refusing any that their algorithm never reads, and fill in the rest from its defaults."""
    chosen = validated(settings)
    if chosen.preset and chosen.algo != "uwcql":
        raise UwcqlError(f"The {chosen.preset} preset trains UWCQL, not {chosen.algo}. Leave out one of the two.")
    for name in settings:
        if chosen.recipe not in (readers := algorithms_that_read(name)):
            raise UwcqlError(
                f"The setting {name} has no effect on {chosen.recipe}, only on {', '.join(readers)}. Leave it out."
            )
    return validated({**ALGORITHMS[chosen.recipe].defaults, **settings})


def used_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings by name, less those that are unset or that the algorithm never reads."""
    unread = {name for name in TrainConfig.model_fields if config.recipe not in algorithms_that_read(name)}
    return config.model_dump(exclude=unread, exclude_none=True)
