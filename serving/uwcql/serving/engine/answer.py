"""What a session returns: a request's rows of the batch that it was decided in."""

from collections.abc import Sequence
from dataclasses import dataclass

from uwcql.client.policy import Step
from uwcql.serving.runtime.lanes import Lane


@dataclass(slots=True, eq=False)
class Batch:
    """The decisions of one pass through a model. The answers to all the requests in that pass share this object."""

    step: Step
    model_version: str


@dataclass(slots=True)
class Answer:
    """The decisions for one request, which are `rows` rows of `batch` from `start`.

    `step` cuts them out. A transport saves that work by encoding the batch once, and cutting the bytes instead.
    """

    batch: Batch
    start: int
    rows: int
    has_row_axis: bool  # False if the request was one row, and not a batch of one
    lanes: Sequence[Lane] = ()

    @property
    def step(self) -> Step:
        return self.batch.step.row(slice(self.start, self.start + self.rows) if self.has_row_axis else self.start)

    def memories(self) -> list[bytes]:
        """In an episode, the memory of each row's lane, for a `SavedLane`. Ask before the episode's next step."""
        return [lane.memory for lane in self.lanes]
