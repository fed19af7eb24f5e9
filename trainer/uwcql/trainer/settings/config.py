"""Training settings, with their defaults and their limits."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from uwcql.protos.errors import UwcqlError
from uwcql.support import defaults
from uwcql.trainer.data.columns import checked_columns
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.settings.stating import MAX_LIMITS, parse_limit

MAX_HISTORY = 256
# After the imagined steps, this share of a run's updates trains the critic for the actor that was kept.
CRITIC_SHARE = 0.4
# Each deviation beyond what the log has seen costs an imagined step this share of all that is still to come.
FENCE_WEIGHT = 0.3


class TrainConfig(BaseModel):
    """Every setting of a run, with the default recipe's values. docs/training.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dataset: str | list[str] = Field(defaults.BUILTIN_DATASET, min_length=1)
    env: str | None = None
    columns: dict[str, list[str]] | None = None
    reward: str | None = None
    continuous: bool = False
    history: Annotated[int, Field(ge=0, le=MAX_HISTORY)] | Literal["auto"] = "auto"
    limits: list[str] | None = Field(None, max_length=MAX_LIMITS)
    max_moves: dict[str, PositiveFloat] | None = Field(None, max_length=MAX_LIMITS)
    references: tuple[float, float] | None = None
    algo: str = "uwcql"
    preset: str | None = None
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
    one_route: bool = True

    model_share: float = Field(0.3, ge=0, le=100)
    imagined_share: float = Field(0.08, ge=0, le=0.5)
    tie_weight: float = Field(1.0, ge=0)
    doubt_weight: float = Field(0.5, ge=0)
    fence_weight: float = Field(FENCE_WEIGHT, ge=0)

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

    nudge_size: float = Field(0.0, ge=0)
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
        """The name of the algorithm to run."""
        return self.preset or self.algo

    @property
    def imagined_steps(self) -> range:
        """The updates, counted from 1, that improve the policy in the dynamics model."""
        count = round(self.imagined_share * self.steps) if self.recipe == "uwcql" and self.model_share else 0
        end = 1 + self.steps - round(CRITIC_SHARE * self.steps)
        return range(end - count, end)

    @field_validator("algo", "preset", "device", "precision", mode="before")
    @classmethod
    def _in_any_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("columns", mode="before")
    @classmethod
    def _by_role(cls, columns: object) -> object:
        return checked_columns(columns) or None if isinstance(columns, Mapping) else columns

    @field_validator("reward")
    @classmethod
    def _is_a_formula(cls, text: str | None) -> str | None:
        try:
            return None if text is None else Formula(text).text
        except UwcqlError as error:
            raise ValueError(str(error).removesuffix(".")) from None

    @field_validator("limits", mode="wrap")
    @classmethod
    def _are_limits(cls, given: object, check: ValidatorFunctionWrapHandler) -> object:
        texts = check([given] if isinstance(given, str) else given)
        try:
            for text in texts or ():
                parse_limit(text)
        except UwcqlError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return texts or None

    @field_validator("dataset", mode="wrap")
    @classmethod
    def _one_or_several(cls, given: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(given)
        except ValidationError:
            raise ValueError("It is a path or an id, or a list of those") from None

    @field_validator("history", mode="wrap")
    @classmethod
    def _steps_or_auto(cls, given: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(given.strip().lower() if isinstance(given, str) else given)
        except ValidationError:
            raise ValueError(f"It is auto, or a number of steps from 0 to {MAX_HISTORY}") from None

    @field_validator("ensemble_size")
    @classmethod
    def _has_a_variance(cls, size: int) -> int:
        if size == 1:
            raise ValueError("An ensemble needs 2 critics or more, and 0 chooses dropout")
        return size
