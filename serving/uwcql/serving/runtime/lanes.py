"""What is remembered of the episodes on one stream."""

from collections.abc import Callable, Iterable, Sequence

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.recording import Recorder, Recording
from uwcql.serving.runtime.checks import actions_for


class Lane:
    """One episode. Its rows of float32 are kept as bytes, which are the quickest to gather into a batch."""

    __slots__ = ("alarmed_at", "evidence", "last_step", "recording", "suspects", "sustained_since")

    def __init__(self, recording: Recording | None = None) -> None:
        self.last_step = b""  # the observation, and the action that followed it
        self.evidence = b""
        self.suspects: tuple[str, ...] = ()  # empty while the alarm is off
        # While it is on, by `time.monotonic`: when it fired, and since when its evidence has been over the threshold.
        self.alarmed_at = 0.0
        self.sustained_since: float | None = None
        self.recording = recording


class Lanes:
    """`count` is told of each change in the number of lanes, and may refuse a rise by raising."""

    def __init__(self, recorder: Recorder | None = None, count: Callable[[int], None] = lambda _: None) -> None:
        self._open: dict[int, Lane] = {}
        self._recorder, self._count = recorder, count

    def __len__(self) -> int:
        return len(self._open)

    def alarmed(self) -> list[Lane]:
        """Any thread may ask."""
        return [lane for lane in self._open.copy().values() if lane.suspects]

    def of_rows(self, ids: Sequence[int], observations: Floats, applied: Floats | None, action_size: int) -> list[Lane]:
        """Without `ids`, row i is lane i. `applied` replaces the actions that they remember.

        Nothing changes if the rows are refused.
        """
        rows = len(observations)
        if not len(ids):
            ids = range(rows)
        elif not len(ids) == len(set(ids)) == rows:
            raise PolicyError(f"Each of the {rows} rows needs a lane of its own: no lane may be missing or repeat.")
        if applied is None:
            return self.find_or_start(ids)
        actions = actions_for(observations, applied, "applied action", action_size)
        lanes = self.find_or_start(ids)
        for lane, action in zip(lanes, actions, strict=True):
            if lane.last_step:
                lane.last_step = lane.last_step[: -action.nbytes] + action.tobytes()
        return lanes

    def find_or_start(self, ids: Sequence[int]) -> list[Lane]:
        try:
            return [self._open[number] for number in ids]
        except KeyError:
            new = [number for number in dict.fromkeys(ids) if number not in self._open]
        if len(self._open) + len(new) > limits.MAX_LANES:
            raise PolicyError(
                f"This stream has its limit of {limits.MAX_LANES} lanes. Reset those whose episodes are over.",
                "RESOURCE_EXHAUSTED",
            )
        self._count(len(new))
        self._open |= {number: Lane(self._recorder.start() if self._recorder else None) for number in new}
        return self.find_or_start(ids)

    def clear(self, ids: Iterable[int] | None) -> None:
        """None stands for all, here and in `end`."""
        for lane in filter(None, map(self._open.get, self._open if ids is None else ids)):
            lane.evidence, lane.suspects = b"", ()

    def end(self, ids: Iterable[int] | None) -> None:
        for number in list(self._open) if ids is None else ids:
            if lane := self._open.pop(number, None):
                self._count(-1)
                if lane.recording:
                    lane.recording.end()
