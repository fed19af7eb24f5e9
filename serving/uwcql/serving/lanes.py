"""What is remembered of the episodes on one stream."""

from collections.abc import Iterable, Sequence

from uwcql.protos import defaults
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats
from uwcql.serving.checks import actions_for
from uwcql.serving.recording import Recorder, Recording


class Lane:
    """One episode. Its rows of float32 are kept as bytes, which are the quickest to gather into a batch."""

    __slots__ = ("evidence", "last_step", "recording", "suspects")

    def __init__(self, recording: Recording | None = None) -> None:
        self.last_step = b""  # the observation, and the action that followed it
        self.evidence = b""
        self.suspects: tuple[str, ...] = ()  # empty while the alarm is off
        self.recording = recording


class Lanes:
    def __init__(self, recorder: Recorder | None = None) -> None:
        self._open: dict[int, Lane] = {}
        self._recorder = recorder

    def __len__(self) -> int:
        return len(self._open)

    def of_rows(self, ids: Sequence[int], observations: Floats, applied: Floats | None, action_size: int) -> list[Lane]:
        """Without `ids`, row i is lane i. `applied` replaces the actions that they remember."""
        rows = len(observations)
        if not len(ids):
            ids = range(rows)
        elif not len(ids) == len(set(ids)) == rows:
            raise PolicyError(f"Each of the {rows} rows needs a lane of its own: no lane may be missing or repeat.")
        lanes = [self._open.get(number) or self._start(number) for number in ids]
        if applied is not None:
            actions = actions_for(observations, applied, "applied action", action_size)
            for lane, action in zip(lanes, actions, strict=True):
                if lane.last_step:
                    lane.last_step = lane.last_step[: -action.nbytes] + action.tobytes()
        return lanes

    def clear(self, ids: Iterable[int] | None) -> None:
        """None stands for all, here and in `end`."""
        for lane in filter(None, map(self._open.get, self._open if ids is None else ids)):
            lane.evidence, lane.suspects = b"", ()

    def end(self, ids: Iterable[int] | None) -> None:
        for number in list(self._open) if ids is None else ids:
            if (lane := self._open.pop(number, None)) and lane.recording:
                lane.recording.save()

    def _start(self, number: int) -> Lane:
        if len(self._open) >= defaults.MAX_LANES:
            raise PolicyError(
                f"This stream has its limit of {defaults.MAX_LANES} lanes. Reset those whose episodes are over.",
                "RESOURCE_EXHAUSTED",
            )
        lane = self._open[number] = Lane(self._recorder.start() if self._recorder else None)
        return lane
