"""The part of an episode that outlives any one stream, for both clients."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, Step, lane_ids
from uwcql.client.protocol import ClientSettings, Heartbeat
from uwcql.client.wire import read_step
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.policy_pb2 import LaneState, Layout, Resumption
from uwcql.protos.tensors import as_floats, write_tensor

HEARTBEAT = PackedRequest(heartbeat=True).SerializeToString()


class SentStep(NamedTuple):
    content: bytes
    lanes: Sequence[int]
    deadline: float
    # The request itself, if resets or clears travel with it.
    edits: PackedRequest | None


class EpisodeState:
    """Keeps what the server has said of each lane, so that a new stream, to any replica, can go on from there."""

    def __init__(self, client: ClientSettings) -> None:
        self.model_version = ""  # known after the first step
        self._settings, self._is_closed = client, False
        self._edits: PackedRequest | None = None
        self._heartbeat, self._can_resume, self._awaits_layout = Heartbeat(), False, False
        self._expected = Layout()
        self._memories: dict[int, bytes] = {}
        self._suspects: dict[int, Sequence[str]] = {}
        # Lanes that have missed a step, and that were cleared, since their memories came.
        self._missed: set[int] = set()
        self._cleared: set[int] = set()

    def reset(self, lanes: Sequence[int] | None = None) -> None:
        self._add_edit(PackedRequest(end_all=True) if lanes is None else PackedRequest(ended_lanes=lane_ids(lanes)))

    def clear_alarm(self, lanes: Sequence[int] | None = None) -> None:
        self._add_edit(PackedRequest(clear_all=True) if lanes is None else PackedRequest(cleared_lanes=lane_ids(lanes)))

    def _add_edit(self, edit: PackedRequest) -> None:
        self._edits = self._edits or PackedRequest()
        self._edits.MergeFrom(edit)
        if self._can_resume:  # appended, since writing all of them anew for each of many lanes would be slow
            self._heartbeat.content += edit.SerializeToString()

    def _renew_heartbeat(self) -> None:
        """Resets and clears go with the next step. Should that be long in coming, the server's gauges still follow."""
        edits = self._edits.SerializeToString() if self._edits else b""
        self._heartbeat.content = HEARTBEAT + edits if self._can_resume else b""

    def _check_open(self) -> None:
        if self._is_closed:
            raise PolicyError("This episode is closed; open a new one.", "FAILED_PRECONDITION")

    def _new_step(self, observation: Observation, lanes: Sequence[int], applied_action: ArrayLike | None) -> SentStep:
        """Its clock starts now."""
        values, names = self._settings._known.read(observation)
        applied = None if applied_action is None else as_floats(applied_action, "applied action")
        ids = lane_ids(lanes)
        edits, self._edits = self._edits, None
        if edits:
            self._renew_heartbeat()
        request = edits or PackedRequest()
        write_tensor(request.observation, values)
        if ids:
            request.lanes.extend(ids)
        if names:
            request.observation_names.extend(names)
        if applied is not None:
            write_tensor(request.applied_action, applied)
        ids = ids or range(len(values) if values.ndim == 2 else 1)
        return SentStep(request.SerializeToString(), ids, time.monotonic() + self._settings.timeout, edits)

    def _opening(self) -> bytes:
        """What to append to a stream's first request. Protobuf reads the two as one message."""
        lanes = [
            LaneState(
                lane=lane,
                memory=self._memories.get(lane),
                suspects=self._suspects.get(lane),
                missed_step=lane in self._missed,
            )
            for lane in self._memories.keys() | self._suspects.keys()
        ]
        if not self.model_version:
            self._expected = self._settings._known.expected
        self._awaits_layout = True
        return PackedRequest(
            model=self._settings.model,
            expected=self._expected,
            cleared_lanes=self._cleared,
            resumption=Resumption(model_version=self.model_version, lanes=lanes),
        ).SerializeToString()

    def _take_introduction(self, response: PackedResponse) -> None:
        """A stream's first reply says which model serves it, and whether the server could take the lanes over."""
        self._awaits_layout, self._can_resume = False, response.HasField("layout")
        self._renew_heartbeat()
        if not self.model_version:
            self._settings._known.meet(response.layout)
            expected, self._expected = self._expected, Layout()
            self._expected.CopyFrom(response.layout)
            self._expected.MergeFrom(expected)  # what the client was told before holds, even if it is now refused
        elif not self._can_resume:
            self._is_closed = True
            raise PolicyError(
                "The episode lost its stream, and the server is too old to take over its alarms. Upgrade the server.",
                "FAILED_PRECONDITION",
            )
        if response.model_version != self.model_version:
            self.model_version = self._settings._known.served_version = response.model_version
            self._memories.clear()  # the server has left out those of the old version

    def _take_reply(self, sent: SentStep, reply: bytes) -> Step:
        response = PackedResponse.FromString(reply)
        if sent.edits:
            self._apply(sent.edits)
        if self._awaits_layout:
            self._take_introduction(response)
        if response.HasField("refusal"):
            self._settings._known.note_refusal(response.refusal.code)
            raise PolicyError(response.refusal.message, response.refusal.code)
        if memories := response.memories:
            self._memories.update(zip(sent.lanes, memories[:], strict=True))
        else:
            self._memories.clear()  # there are too many to hand back
        if self._missed or self._cleared:
            self._missed.difference_update(sent.lanes)
            self._cleared.difference_update(sent.lanes)
        decisions = response.decisions
        if alarms := decisions.alarms:
            self._suspects.update((sent.lanes[alarm.row], alarm.suspects[:]) for alarm in alarms)
        return read_step(decisions)

    def _give_up(self, sent: SentStep, cause: BaseException) -> None:
        """No answer will come. Unless the step was refused, the next must not be judged against the last answered."""
        if sent.edits:
            self._apply(sent.edits)
        if not (isinstance(cause, PolicyError) and cause.code == "RESOURCE_EXHAUSTED"):
            self._missed.update(lane for lane in sent.lanes if lane in self._memories)

    def _apply(self, edits: PackedRequest) -> None:
        known = self._memories.keys() | self._suspects.keys() if edits.end_all or edits.clear_all else ()
        for lane in known if edits.clear_all else edits.cleared_lanes:
            self._suspects.pop(lane, None)
            if lane in self._memories:
                self._cleared.add(lane)
        for lane in known if edits.end_all else edits.ended_lanes:
            self._memories.pop(lane, None)
            self._suspects.pop(lane, None)
            self._missed.discard(lane)
            self._cleared.discard(lane)
