"""What a run's dynamics model said of its policy, and of itself."""

from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.dynamics.checking import ModelCheck, Trace
from uwcql.trainer.judging.verdicts import Estimate
from uwcql.trainer.runs.folder import JUDGEMENT, RunFolder

type Kept = Literal["improved", "cloned"]


class Judgement(BaseModel):
    """`kept` and `why` are None if the run made no improved policy to choose."""

    kept: Kept | None
    why: str | None
    estimate: Estimate
    check: ModelCheck
    traces: list[Trace]

    @classmethod
    def of(cls, run: RunFolder) -> Self | None:
        """None if the run has not come so far, or fits no model."""
        try:
            return cls.model_validate_json((run.path / JUDGEMENT).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise UwcqlError(
                f"{run.path / JUDGEMENT} is damaged. The run works without it, if you delete it."
            ) from None

    def write(self, run: RunFolder) -> None:
        run.write(JUDGEMENT, self.model_dump_json().encode())
