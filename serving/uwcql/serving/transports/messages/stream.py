"""The method `Episode` of `uwcql.v1.PolicyService`: a stream of steps, which a later stream can take over."""

from collections.abc import Sequence

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.policy_pb2 import EpisodeRequest, Refusal
from uwcql.protos.tensors import read_tensor
from uwcql.serving.engine.episode import OpenEpisode
from uwcql.serving.engine.session import Session
from uwcql.serving.runtime.lanes import SavedLane
from uwcql.serving.transports.messages.coding import encode_answer, encode_layout, parse_packed

# The least that a message adds to its observation's values: two tags and two lengths.
BARE_OVERHEAD = 4
# A client hands its lanes' memories back in one request, so they must fit in one beside a step.
MAX_MEMORY_BYTES = limits.LEAST_MESSAGE_LIMIT // 2


class EpisodeStream:
    """Answers the requests of one stream, in order. The first step settles the model and its version.

    If that step has `resumption`, the stream is resumable: a refusal is a reply, and replies hold the lanes' memories.
    """

    def __init__(self, session: Session) -> None:
        session.admit_episode()
        self._session = session
        self._episode: OpenEpisode | None = None
        self._is_resumable = False
        self._introduction = b""  # what only the first reply of a resumable stream carries

    async def answer(self, message: bytes) -> bytes | None:
        """The reply to a request, or None to a heartbeat. If it raises, the transport must end the stream."""
        request = parse_packed(message, EpisodeRequest)
        if request.heartbeat:
            if self._episode:
                _end_and_clear(self._episode, request)
            return None
        episode = self._episode or self._open(request)
        try:
            observation = request.observation
            lane_ids: Sequence[int] = ()
            if 0 < len(message) - BARE_OVERHEAD <= len(observation.values):  # most steps carry nothing else
                answer = await episode.step(read_tensor(observation, "observation"))
            else:
                _end_and_clear(episode, request)  # these count even if the step is refused
                lane_ids, has_applied = request.lanes[:], request.HasField("applied_action")
                applied = read_tensor(request.applied_action, "applied action") if has_applied else None
                observations = read_tensor(observation, "observation")
                answer = await episode.step(observations, lane_ids, applied, request.observation_names)
            sends_memories = self._is_resumable and episode.memory_bytes() <= MAX_MEMORY_BYTES
            reply = encode_answer(answer, lane_ids, answer.memories() if sends_memories else ())
        except Exception as error:
            if not self._is_resumable:
                raise
            failure = self._session.report_failure(error)
            refusal = Refusal(code=failure.code, message=str(failure))
            reply = PackedResponse(refusal=refusal, model_version=episode.model.version).SerializeToString()
        if self._introduction:
            reply, self._introduction = reply + self._introduction, b""
        return reply

    def _open(self, first: PackedRequest) -> OpenEpisode:
        earlier = first.resumption
        self._session.select(first.model)
        episode = self._episode = self._session.open_episode(earlier.model_version, first.expected)
        _check_lane_count(earlier.lanes)
        episode.resume([SavedLane(each.lane, each.memory, each.suspects, each.missed_step) for each in earlier.lanes])
        if first.HasField("resumption"):
            self._is_resumable, self._introduction = True, encode_layout(episode.model)
        return episode


def _end_and_clear(episode: OpenEpisode, request: PackedRequest) -> None:
    _check_lane_count(request.lanes, request.ended_lanes, request.cleared_lanes)
    episode.end_lanes(None if request.end_all else request.ended_lanes)
    episode.clear_alarms(None if request.clear_all else request.cleared_lanes)


def _check_lane_count(*lists: Sequence[object]) -> None:
    """Refuse a list so long that merely reading it would stall the other clients."""
    if max(map(len, lists)) > limits.MAX_SERVER_LANES:
        raise PolicyError(f"A request may list {limits.MAX_SERVER_LANES} lanes at most.", "RESOURCE_EXHAUSTED")
