"""Lanes: the episodes that one client steps together, each with a memory and an alarm of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Floats
from uwcql.serving.runtime.checks import actions_for, all_finite, as_rows


class LaneRecording(Protocol):
    """What a lane reports its steps to, if the server records episodes."""

    def add(self, memory_before: bytes, memory: bytes, alarmed: bool) -> None:
        """The lane's memory before and after a step. `memory_before` is empty if no known step led to this one."""

    def end(self) -> None: ...


class SavedLane(NamedTuple):
    """What a client kept of a lane, so that any server can go on with it."""

    id: int
    memory: bytes = b""
    suspects: Sequence[str] = ()  # empty while the alarm is off
    missed_step: bool = False  # a step went unanswered, so the next observation does not follow from `memory`


class Lane:
    """The state of one episode between two steps."""

    __slots__ = ("alarmed_at", "has_last_step", "memory", "recording", "shadow", "suspects", "sustained_since")

    def __init__(self, memory: bytes, recording: LaneRecording | None = None) -> None:
        self.memory = memory  # a row of the graph's `next_memory`, which only `MemoryLayout` looks into
        self.has_last_step = False  # whether `memory` holds the step that led to the next observation
        self.suspects: tuple[str, ...] = ()  # empty while the alarm is off
        # By `time.monotonic`: when the alarm fired, and since when its evidence has stayed over the threshold.
        self.alarmed_at = 0.0
        self.sustained_since: float | None = None
        self.recording = recording
        self.shadow: tuple[str, Lane] | None = None  # the version and the lane of a shadow model with a history


class Lanes:
    """One client's open lanes, by id. A lane starts when its id is first used.

    `count_change` is told of each change in the number of lanes, and may refuse a rise by raising.
    """

    def __init__(
        self,
        layout: MemoryLayout,
        start_recording: Callable[[], LaneRecording | None] = lambda: None,
        count_change: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._open: dict[int, Lane] = {}
        self._layout, self._start_recording, self._count_change = layout, start_recording, count_change

    def __len__(self) -> int:
        return len(self._open)

    def alarmed(self) -> list[Lane]:
        """The lanes whose alarm is on. It is safe to call from any thread."""
        return [lane for lane in self._open.copy().values() if lane.suspects]

    def checked_rows(self, observations: Floats, size: int, ids: Sequence[int]) -> Floats:
        """`as_rows`. If a reading is missing, time goes on without these lanes, so their pasts end here."""
        try:
            return as_rows(observations, "observation", size)
        except PolicyError:
            if self._layout.history and not all_finite(observations):
                rows = range(len(observations) if observations.ndim > 1 else 1)
                for lane in filter(None, map(self._open.get, ids if len(ids) else rows)):
                    if lane.has_last_step:
                        lane.memory, lane.has_last_step = self._layout.after_gap(lane.memory), False
                        lane.shadow = None
            raise

    def for_step(
        self, ids: Sequence[int], observations: Floats, applied: Floats | None, action_size: int
    ) -> list[Lane]:
        """The lane of each row of `observations`. Without `ids`, row i is lane i.

        `applied` replaces the actions that the lanes remember. For a new lane, it is the action in force.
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
            lane.memory = self._layout.with_action(lane.memory, action)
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
        self._count_change(len(new))
        blank = self._layout.blank()
        self._open |= {number: Lane(blank, self._start_recording()) for number in new}
        return self.find_or_start(ids)

    def clear(self, ids: Iterable[int] | None) -> None:
        """Turn off the alarms of these lanes, or of all if `ids` is None, and drop their evidence."""
        for lane in filter(None, map(self._open.get, self._open if ids is None else ids)):
            lane.memory, lane.suspects = self._layout.without_evidence(lane.memory), ()

    def end(self, ids: Iterable[int] | None) -> None:
        """Forget these lanes, or all if `ids` is None, and finish their recordings."""
        for number in list(self._open) if ids is None else ids:
            if lane := self._open.pop(number, None):
                self._count_change(-1)
                if lane.recording:
                    lane.recording.end()
