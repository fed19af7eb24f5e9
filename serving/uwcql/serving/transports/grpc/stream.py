"""One `Episode` stream: its model, its lanes, and what lets a later stream take them over."""

from collections.abc import Sequence

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.policy_pb2 import Refusal
from uwcql.protos.tensors import read_tensor
from uwcql.serving.engine.admission import Admission
from uwcql.serving.engine.batching import Job
from uwcql.serving.engine.catalog import NamedModel
from uwcql.serving.runtime.checks import as_rows
from uwcql.serving.runtime.lanes import Lanes

# The least that a message adds to its observation's values: two tags and two lengths.
BARE_OVERHEAD = 4
# A client hands its lanes' memories back in one request, so they must fit in one beside a step.
MAX_MEMORY_BYTES = limits.LEAST_MESSAGE_LIMIT // 2


class Stream:
    """The first request settles the model and its version. Call `close` whatever happens after that."""

    def __init__(self, served: NamedModel, first: PackedRequest, gate: Admission) -> None:
        self._served, self._model = served, served.file.version_or_newest(first.resumption.model_version)
        self._lanes = Lanes(served.recorder, gate.count_lanes)
        self._expected_layout = first.expected.observations
        self._expects_own_order = first.expected.observations in (0, self._model.layout.observations)
        self.is_resumable = first.HasField("resumption")
        self._introduction = self._model.layout_reply
        served.open_streams[self._lanes] = self._model
        try:
            self._take_over(first)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lanes.end(None)
        del self._served.open_streams[self._lanes]
        self._served.file.keep_a_while(self._model)

    def end_and_clear(self, request: PackedRequest) -> None:
        _check_lane_count(request.lanes, request.ended_lanes, request.cleared_lanes)
        self._lanes.end(None if request.end_all else request.ended_lanes)
        self._lanes.clear(None if request.clear_all else request.cleared_lanes)

    def job(self, request: PackedRequest, size: int) -> Job:
        """Resets and clears count even if the step that they came with is refused."""
        model, lanes = self._model, self._lanes
        ids: Sequence[int] = ()
        applied = None
        has_extras = not 0 < size - BARE_OVERHEAD <= len(request.observation.values)  # most steps carry nothing else
        if has_extras:
            self.end_and_clear(request)
            ids = request.lanes[:]
            if request.HasField("applied_action"):
                applied = read_tensor(request.applied_action, "applied action")
        given = read_tensor(request.observation, "observation")
        rows = as_rows(given, "observation", model.observation_size)
        if has_extras or not self._expects_own_order:
            rows = model.in_own_order(rows, request.observation_names, self._expected_layout)
        return Job(
            self._served, model, rows, given.ndim == 2, lanes.of_rows(ids, rows, applied, model.action_size), ids
        )

    def reply(self, job: Job, decisions: bytes) -> bytes:
        """Protobuf messages that are written one after the other are read as one."""
        if not self.is_resumable:
            return decisions
        if len(self._lanes) * self._model.memory_bytes <= MAX_MEMORY_BYTES:
            memories = [lane.last_step + lane.evidence for lane in job.lanes]
            decisions += PackedResponse(memories=memories).SerializeToString()
        return self._introduced(decisions)

    def refusal(self, error: PolicyError) -> bytes:
        refusal = Refusal(code=error.code, message=str(error))
        return self._introduced(PackedResponse(refusal=refusal, model_version=self._model.version).SerializeToString())

    def _introduced(self, reply: bytes) -> bytes:
        reply, self._introduction = reply + self._introduction, b""
        return reply

    def _take_over(self, first: PackedRequest) -> None:
        earlier, model = first.resumption, self._model
        model.check_actions(first.expected)
        _check_lane_count(earlier.lanes)
        lanes = self._lanes.find_or_start([state.lane for state in earlier.lanes])
        for lane, state in zip(lanes, earlier.lanes, strict=True):
            model.restore(lane, state, earlier.model_version == model.version)


def _check_lane_count(*lists: Sequence[object]) -> None:
    if max(map(len, lists)) > limits.MAX_SERVER_LANES:
        raise PolicyError(f"A request may list {limits.MAX_SERVER_LANES} lanes at most.", "RESOURCE_EXHAUSTED")
