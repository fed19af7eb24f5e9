"""Training settings: their defaults, their limits, and their TOML form."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError

MAX_CONFIG_BYTES = 2**16


class TrainConfig(BaseModel):
    """Every setting of a run. docs/training.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dataset: str = Field(defaults.BUILTIN_DATASET, min_length=1)
    env: str | None = None
    steps: int = Field(30_000, ge=1, le=10**9)
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)

    batch_size: int = Field(256, ge=1, le=2**16)
    hidden_size: int = Field(256, ge=8, le=2048)
    discount: float = Field(0.99, ge=0, lt=1)
    critic_learning_rate: float = Field(1e-3, gt=0)
    actor_learning_rate: float = Field(1e-3, gt=0)
    target_update_rate: float = Field(0.02, gt=0, le=1)
    actor_delay: int = Field(2, ge=1)
    target_noise: float = Field(0.2, ge=0)
    target_noise_clip: float = Field(0.5, ge=0)
    cloning_weight: float = Field(0.15, ge=0)
    return_preference: float = Field(5.0, ge=0, le=50)

    conservative_weight: float = Field(0.25, ge=0)
    penalized_share: float = Field(0.25, gt=0, le=1)
    sampled_actions: int = Field(8, ge=2, le=256, multiple_of=2)
    sample_noise: float = Field(0.2, gt=0)
    uncertainty_weights: bool = True
    dropout_rate: float = Field(0.1, gt=0, lt=1)
    dropout_samples: int = Field(16, ge=2, le=256)

    log_every: int = Field(250, ge=1)
    checkpoint_every: int = Field(2500, ge=1)
    evaluate_every: int = Field(5000, ge=1)
    evaluation_episodes: int = Field(5, ge=0, le=1000)

    # A run stores what these three resolved to, because its weights depend on them.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    threads: int = Field(0, ge=0, le=256)


def parse_config(settings: Mapping[str, Any]) -> TrainConfig:
    try:
        return TrainConfig(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            raise UwcqlError(f"The setting {name} = {problem['input']!r} is not valid. {problem['msg']}.") from None
        close = difflib.get_close_matches(name, TrainConfig.model_fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "docs/training.md lists the settings."
        raise UwcqlError(f"There is no setting {name!r}. {hint}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a TOML file. `Batch-Size` is read as `batch_size`."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UwcqlError(f"{path} is too large for a settings file: the limit is {MAX_CONFIG_BYTES} bytes.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UwcqlError(f"{path} is not valid UTF-8 TOML: {error}") from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UwcqlError(f"{path} gives one setting twice, in different spellings.")
    return settings
