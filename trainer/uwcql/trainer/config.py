"""Training settings: their defaults, their limits, and their TOML form."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import checked_columns
from uwcql.trainer.recipes import READ_ONLY_BY, RECIPES

MAX_CONFIG_BYTES = 2**16


class TrainConfig(BaseModel):
    """Every setting of a run, with the default recipe's values. docs/training.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dataset: str = Field(defaults.BUILTIN_DATASET, min_length=1)
    env: str | None = None
    columns: dict[str, list[str]] | None = None
    references: tuple[float, float] | None = None
    algo: Literal["uwcql", "cql", "td3bc", "fisher-brc", "bc"] = "uwcql"
    preset: Literal["paper"] | None = None
    steps: int = Field(15_000, ge=1, le=10**9)
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)

    batch_size: int = Field(256, ge=1, le=2**16)
    actor_width: int = Field(256, ge=8, le=2048)
    actor_learning_rate: float = Field(3e-3, gt=0)
    actor_decay: bool = True
    actor_delay: int = Field(2, ge=1)
    return_preference: float = Field(12.0, ge=0, le=50)
    opening_share: float = Field(0.25, ge=0, le=1)
    opening_preference: float = Field(2.0, ge=0, le=1000)

    critic_width: int = Field(128, ge=8, le=2048)
    critic_learning_rate: float = Field(1e-3, gt=0)
    critic_return_preference: float = Field(3.0, ge=0, le=50)
    layer_norm: bool = True
    normalize_values: bool = True
    discount: float = Field(0.997, ge=0, lt=1)
    trace_decay: float = Field(0.85, ge=0, le=1)
    target_update_rate: float = Field(0.05, gt=0, le=1)
    target_noise: float = Field(0.2, ge=0)
    target_noise_clip: float = Field(0.5, ge=0)

    conservative_weight: float = Field(1.0, ge=0)
    penalized_share: float = Field(0.25, gt=0, le=1)
    sampled_actions: int = Field(2, ge=1, le=128)
    sample_noise: float = Field(0.2, gt=0)
    uncertainty_weights: bool = True
    dropout_rate: float = Field(0.1, gt=0, lt=1)
    dropout_samples: int = Field(16, ge=2, le=256)
    ensemble_size: int = Field(0, ge=0, le=64)

    nudge_size: float = Field(30.0, ge=0)
    nudge_urgency: float = Field(10.0, ge=0)
    nudge_limit: float = Field(1.0, gt=0)

    bellman_weight: float = Field(1.0, gt=0)
    cloning_weight: float = Field(0.4, ge=0)
    slope_weight: float = Field(0.1, ge=0)
    reward_bonus: float = 5.0
    behaviour_share: float = Field(0.5, gt=0, lt=1)
    behaviour_learning_rate: float = Field(1e-3, gt=0)

    dynamics_steps: int = Field(1500, ge=1, le=10**7)
    calibration_steps: int = Field(48_000, ge=0, le=10**7)

    log_every: int = Field(250, ge=1)
    checkpoint_every: int = Field(2500, ge=1)
    evaluate_every: int = Field(1500, ge=1)
    evaluation_episodes: int = Field(5, ge=0, le=1000)

    # A run stores what these three resolved to, because its weights depend on them.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    threads: int = Field(0, ge=0, le=256)

    @property
    def recipe(self) -> str:
        return self.preset or self.algo

    @field_validator("algo", "preset", "device", "precision", mode="before")
    @classmethod
    def _in_any_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("columns", mode="before")
    @classmethod
    def _by_role(cls, columns: object) -> object:
        return checked_columns(columns) or None if isinstance(columns, Mapping) else columns

    @field_validator("ensemble_size")
    @classmethod
    def _has_a_variance(cls, size: int) -> int:
        if size == 1:
            raise ValueError("An ensemble needs 2 critics or more, and 0 chooses dropout")
        return size

    def used_settings(self) -> dict[str, Any]:
        """Without those that are unset, or that this run's recipe never reads."""
        unread = {name for name, recipes in READ_ONLY_BY.items() if self.recipe not in recipes}
        return self.model_dump(exclude=unread, exclude_none=True)


def parse_config(settings: Mapping[str, Any]) -> TrainConfig:
    """`settings` over the values of the recipe that they choose."""
    chosen = validated(settings)
    if chosen.preset and chosen.algo != "uwcql":
        raise UwcqlError(f"The {chosen.preset} preset trains UWCQL, not {chosen.algo}. Leave out one of the two.")
    for name in settings:
        if chosen.recipe not in READ_ONLY_BY.get(name, RECIPES):
            readers = ", ".join(READ_ONLY_BY[name])
            raise UwcqlError(f"The setting {name} has no effect on {chosen.recipe}, only on {readers}. Leave it out.")
    return validated({**RECIPES[chosen.recipe], **settings})


def validated(settings: Mapping[str, Any]) -> TrainConfig:
    try:
        return TrainConfig(**settings)
    except ValidationError as error:
        raise UwcqlError(explain(error, TrainConfig.model_fields)) from None


def explain(error: ValidationError, known_names: Iterable[str]) -> str:
    problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")  # a misspelling explains more
    name = [part for part in problem["loc"] if isinstance(part, str)][-1]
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
