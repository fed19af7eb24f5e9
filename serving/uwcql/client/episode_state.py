"""The part of an episode that outlives any one stream, for both clients."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from uwcql.client.endpoint import Endpoint
from uwcql.client.policy import Observation, Step, lane_ids
from uwcql.client.protocol import Heartbeat
from uwcql.client.wire import read_step
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.policy_pb2 import LaneState, Layout, Resumption
from uwcql.protos.tensors import as_floats, write_tensor

HEARTBEAT = PackedRequest(heartbeat=True).SerializeToString()


class SentStep(NamedTuple):
    """A step that awaits its reply, with all that is needed to send it again."""

    content: bytes
    lanes: Sequence[int]
    deadline: float
    # The request itself, if resets or clears travel with it.
    edits: PackedRequest | None


class EpisodeState:
    """Keeps what the server has said of each lane, so that a new stream, to any replica, can go on from there."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.model_version = ""  # known after the first step
        self._endpoint, self._is_closed = endpoint, False
        self._edits: PackedRequest | None = None  # resets and clears that wait for the next step
        self._heartbeat, self._can_resume, self._awaits_layout = Heartbeat(), False, False
        self._expected = Layout()
        self._memories: dict[int, bytes] = {}
        self._suspects: dict[int, Sequence[str]] = {}
        # The lanes that have missed a step since their memory came, and those that were cleared since.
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
        """Put the waiting resets and clears in the heartbeat too, so the server's gauges need not wait for a step."""
        edits = self._edits.SerializeToString() if self._edits else b""
        self._heartbeat.content = HEARTBEAT + edits if self._can_resume else b""

    def _check_open(self) -> None:
        if self._is_closed:
            raise PolicyError("This episode is closed; open a new one.", "FAILED_PRECONDITION")

    def _new_step(self, observation: Observation, lanes: Sequence[int], applied_action: ArrayLike | None) -> SentStep:
        """Encode a step, with the waiting resets and clears. Its timeout starts now."""
        values, names = self._endpoint.known.read(observation)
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
        return SentStep(request.SerializeToString(), ids, time.monotonic() + self._endpoint.timeout, edits)

    def _opening(self) -> bytes:
        """The fields that choose the model and resume the lanes, to append to a stream's first request.

        Protobuf reads the two as one message.
        """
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
            self._expected = self._endpoint.known.expected
        self._awaits_layout = True
        return PackedRequest(
            model=self._endpoint.model,
            expected=self._expected,
            cleared_lanes=self._cleared,
            resumption=Resumption(model_version=self.model_version, lanes=lanes),
        ).SerializeToString()

    def _take_introduction(self, response: PackedResponse) -> None:
        """Learn from a stream's first reply which model serves it, and whether the server took the lanes over."""
        self._awaits_layout, self._can_resume = False, response.HasField("layout")
        self._renew_heartbeat()
        if not self.model_version:
            self._endpoint.known.meet(response.layout)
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
            self.model_version = self._endpoint.known.served_version = response.model_version
            self._memories.clear()  # the server has left out those of the old version

    def _take_reply(self, sent: SentStep, reply: bytes) -> Step:
        """Keep what a reply says of the lanes, and return its step or raise its refusal."""
        response = PackedResponse.FromString(reply)
        if sent.edits:
            self._apply(sent.edits)
        if self._awaits_layout:
            self._take_introduction(response)
        if response.HasField("refusal"):
            self._endpoint.known.note_refusal(response.refusal.code)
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
        """Note that a step will get no reply.

        Unless it was refused, its lanes have missed it, and their next step must not be judged against the one before.
        """
        if sent.edits:
            self._apply(sent.edits)
        if not (isinstance(cause, PolicyError) and cause.code == "RESOURCE_EXHAUSTED"):
            self._missed.update(lane for lane in sent.lanes if lane in self._memories)

    def _apply(self, edits: PackedRequest) -> None:
        """Do to this copy of the lanes what the resets and clears in `edits` do to the server's."""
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
