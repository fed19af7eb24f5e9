"""One run of a sweep, and the result that it leaves in its folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from uwcql.protos.errors import UwcqlError
from uwcql.support import defaults
from uwcql.trainer.settings.parsing import read_settings

RESULT = "result.json"


class Point(NamedTuple):
    """A periodic evaluation."""

    seconds: float
    mean_return: float
    score: float | None


class Job(BaseModel):
    dataset: str
    algorithm: str
    folder: Path
    settings: dict[str, Any]
    env: str | None  # as typed on the command line, the only place that may name a package to import
    episodes: int
    evaluation_seed: int
    data_changed: int | None  # the dataset's modification time in nanoseconds; None for a Minari id

    def __str__(self) -> str:
        return f"{self.dataset}, {self.algorithm}, seed {self.seed}"

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    def device(self) -> str:
        """The device that the run chose when it started or, if it has not started, the one in its settings."""
        with suppress(OSError, UwcqlError):  # the worker will report a damaged run
            return str(read_settings(self.folder / defaults.RUN_SETTINGS).get("device", self.settings["device"]))
        return str(self.settings["device"])

    def request(self) -> dict[str, Any]:
        """The fields that the result depends on, as JSON data, to compare with those stored in a result."""
        return self.model_dump(mode="json", exclude={"dataset", "algorithm", "folder"})

    def result(self) -> Result | None:
        """The result in the job's folder, or None if there is none or it was made for another request."""
        try:
            result = Result.model_validate_json((self.folder / RESULT).read_bytes())
        except FileNotFoundError, ValidationError:
            return None
        return result if result.request == self.request() else None


class Result(BaseModel):
    """The evaluation of a run's final checkpoint. The scores are None without reference returns."""

    request: dict[str, Any]
    seconds: float
    returns: list[float] = Field(min_length=1)
    mean_return: float
    score: float | None
    dataset_return: float | None  # None if the data has no rewards, or a formula's in place of the environment's
    dataset_score: float | None
    curve: list[Point]

    @property
    def dataset_mark(self) -> float | None:
        """The dataset's score or, with no reference returns, its return."""
        return self.dataset_return if self.dataset_score is None else self.dataset_score
