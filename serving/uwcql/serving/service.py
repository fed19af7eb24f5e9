"""`uwcql.v1.PolicyService`: from requests to jobs for the models."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from uwcql.client.protocol import SERVICE
from uwcql.client.wire import Replies
from uwcql.protos import defaults, policy_pb2
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest
from uwcql.protos.tensors import read_tensor
from uwcql.serving.batching import Batcher, Job, decide
from uwcql.serving.catalog import Catalog, Served
from uwcql.serving.checks import as_rows
from uwcql.serving.gate import INLINE_ROWS, Call, Gate
from uwcql.serving.lanes import Lanes
from uwcql.serving.model import Model

# The least that a message adds to its observation's values: two tags and two lengths.
BARE_OVERHEAD = 4


class PolicyService:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog, self._gate, self._batcher = catalog, gate, Batcher()

    def handler(self) -> grpc.GenericRpcHandler:
        guarded = self._gate.guarded
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Act": grpc.unary_unary_rpc_method_handler(guarded(self._act)),
            "Episode": grpc.stream_stream_rpc_method_handler(guarded(self._episode)),
            "Score": grpc.unary_unary_rpc_method_handler(guarded(self._score)),
            "GetModelInfo": grpc.unary_unary_rpc_method_handler(guarded(self._model_info)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _find(self, name: str, call: Call) -> tuple[Served, Model]:
        served = self._catalog.find(name)
        call.model = served.name
        return served, served.file.model

    async def _act(self, message: bytes, call: Call) -> bytes:
        request = _parse(message, policy_pb2.ActRequest)
        served, model = self._find(request.model, call)
        given = read_tensor(request.observation, "observation")
        job = Job(served, model, as_rows(given, "observation", model.observation_size), given.ndim == 2)
        return await self._answer(job, is_alone=False)

    async def _score(self, message: bytes, call: Call) -> bytes:
        """Proposals are not counted: a caller trying odd actions must not look like a policy in trouble."""
        request = _parse(message, policy_pb2.ScoreRequest)
        _, model = self._find(request.model, call)
        given = read_tensor(request.observation, "observation")
        rows, proposals = model.checked(given, read_tensor(request.proposed_action, "proposed action"))
        step = await self._gate.run(len(rows), lambda: model.decide(rows, proposals))
        return Replies(step, model.version).encode(0, len(rows), given.ndim == 2)

    async def _episode(self, _: object, call: Call) -> None:
        gate, read, write = self._gate, call.context.read, call.context.write
        gate.admit_episode()
        lanes, counted_lanes = None, 0
        try:
            while isinstance(message := await read(), bytes):
                request = _parse(message, policy_pb2.EpisodeRequest)
                if lanes is None:  # the first step settles the model and its version
                    served, model = self._find(request.model, call)
                    lanes = Lanes(served.recorder)
                job = _step_job(request, len(message), served, model, lanes)
                if added := len(lanes) - counted_lanes:
                    counted_lanes, gate.open_lanes = counted_lanes + added, gate.open_lanes + added
                    if added > 0 and gate.open_lanes > defaults.MAX_SERVER_LANES:
                        raise PolicyError(
                            f"The server has its limit of {defaults.MAX_SERVER_LANES} lanes.", "RESOURCE_EXHAUSTED"
                        )
                await write(await self._answer(job, is_alone=gate.open_episodes == 1))
        finally:
            gate.open_episodes -= 1
            gate.open_lanes -= counted_lanes
            if lanes:
                lanes.end(None)

    async def _model_info(self, message: bytes, call: Call) -> bytes:
        served, model = self._find(policy_pb2.GetModelInfoRequest.FromString(message).model, call)
        names = [each.name for each in self._catalog]
        info = policy_pb2.GetModelInfoResponse(name=served.name, card=model.card, version=model.version, names=names)
        return info.SerializeToString()

    async def _answer(self, job: Job, is_alone: bool) -> bytes:
        if len(job.observations) <= INLINE_ROWS:
            return await self._batcher.answer(job, is_alone)
        job.served.count(*await self._gate.run(len(job.observations), lambda: decide([job])))
        assert isinstance(job.outcome, bytes)
        return job.outcome


def _parse(message: bytes, public_type: type[Message]) -> PackedRequest:
    request = PackedRequest.FromString(message)
    if request.observation.values:
        return request
    # Protobuf also lets a sender write floats one by one. Writing the message anew packs them.
    return PackedRequest.FromString(public_type.FromString(message).SerializeToString())


def _step_job(request: PackedRequest, size: int, served: Served, model: Model, lanes: Lanes) -> Job:
    given = read_tensor(request.observation, "observation")
    rows = as_rows(given, "observation", model.observation_size)
    ids: Sequence[int] = ()
    applied = None
    if size > given.nbytes + BARE_OVERHEAD:  # most steps carry only an observation
        if max(len(request.lanes), len(request.ended_lanes), len(request.cleared_lanes)) > defaults.MAX_SERVER_LANES:
            raise PolicyError(f"A request may list {defaults.MAX_SERVER_LANES} lanes at most.", "RESOURCE_EXHAUSTED")
        ids = request.lanes[:]
        lanes.end(None if request.end_all else request.ended_lanes)
        lanes.clear(None if request.clear_all else request.cleared_lanes)
        if request.HasField("applied_action"):
            applied = read_tensor(request.applied_action, "applied action")
    return Job(served, model, rows, given.ndim == 2, lanes.of_rows(ids, rows, applied, model.action_size), ids)
