"""`uwcql.v1.PolicyService`: from requests to jobs for the models."""

from typing import Any

import grpc
from google.protobuf.message import Message

from uwcql.client.protocol import SERVICE
from uwcql.client.wire import Replies
from uwcql.protos import policy_pb2
from uwcql.protos.packed_pb2 import PackedRequest
from uwcql.protos.tensors import Floats, read_tensor
from uwcql.serving.engine.admission import INLINE_ROWS, Admission, Call
from uwcql.serving.engine.batching import Batcher, Job, decide
from uwcql.serving.engine.catalog import Catalog, NamedModel
from uwcql.serving.runtime.checks import as_rows
from uwcql.serving.runtime.model import Model
from uwcql.serving.transports.grpc.stream import Stream


class PolicyService:
    def __init__(self, catalog: Catalog, gate: Admission) -> None:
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

    def _find(self, name: str, call: Call) -> tuple[NamedModel, Model]:
        served = self._catalog.find(name)
        call.model = served.name
        return served, served.file.model

    async def _act(self, message: bytes, call: Call) -> bytes:
        request = _parse(message, policy_pb2.ActRequest)
        served, model = self._find(request.model, call)
        given = read_tensor(request.observation, "observation")
        rows = as_rows(given, "observation", model.observation_size)
        rows = _as_expected(rows, request, model)
        reply = await self._answer(Job(served, model, rows, given.ndim == 2), is_alone=False)
        return reply + _layout_if_unknown(request, model)

    async def _score(self, message: bytes, call: Call) -> bytes:
        """Proposals are not counted: a caller trying odd actions must not look like a policy in trouble."""
        request = _parse(message, policy_pb2.ScoreRequest)
        _, model = self._find(request.model, call)
        given = read_tensor(request.observation, "observation")
        rows, proposals = model.checked(given, read_tensor(request.proposed_action, "proposed action"))
        rows = _as_expected(rows, request, model)
        step = await self._gate.run(len(rows), lambda: model.decide(rows, proposals))
        return Replies(step, model.version).encode(0, len(rows), given.ndim == 2) + _layout_if_unknown(request, model)

    async def _episode(self, _: object, call: Call) -> None:
        gate, read, write = self._gate, call.context.read, call.context.write
        gate.admit_episode()
        stream = None
        try:
            while isinstance(message := await read(), bytes):
                request = _parse(message, policy_pb2.EpisodeRequest)
                if request.heartbeat:
                    if stream:
                        stream.end_and_clear(request)
                    continue
                if stream is None:
                    stream = Stream(self._find(request.model, call)[0], request, gate)
                try:
                    job = stream.job(request, len(message))
                    reply = stream.reply(job, await self._answer(job, is_alone=gate.open_episodes == 1))
                except Exception as error:
                    if not stream.is_resumable:
                        raise
                    reply = stream.refusal(gate.count_failure(error, call))
                await write(reply)
        finally:
            gate.open_episodes -= 1
            if stream:
                stream.close()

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


def _as_expected(rows: Floats, request: PackedRequest, model: Model) -> Floats:
    model.check_actions(request.expected)
    return model.in_own_order(rows, request.observation_names, request.expected.observations)


def _layout_if_unknown(request: PackedRequest, model: Model) -> bytes:
    return b"" if request.expected.observations or not request.HasField("expected") else model.layout_reply


def _parse(message: bytes, public_type: type[Message]) -> PackedRequest:
    request = PackedRequest.FromString(message)
    if request.observation.values:
        return request
    # Protobuf also lets a sender write floats one by one. Writing the message anew packs them.
    return PackedRequest.FromString(public_type.FromString(message).SerializeToString())
