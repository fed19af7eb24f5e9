"""`uwcql.v1.PolicyService`: converts requests, asks the policy, and maps its errors to status codes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from uwcql.client.policy import Step
from uwcql.client.wire import write_step
from uwcql.protos import defaults, policy_pb2
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats, read_tensor
from uwcql.serving.checks import actions_for, as_rows
from uwcql.serving.lanes import Lanes
from uwcql.serving.metrics import ModelMetrics
from uwcql.serving.model import Model
from uwcql.serving.recording import Recorder

logger = logging.getLogger(__name__)

SERVICE_NAME: str = policy_pb2.DESCRIPTOR.services_by_name["PolicyService"].full_name
# Up to this many rows are decided on the event loop, where they take a millisecond at most and
# need no hand-off between threads. Larger requests go to a worker, so that they stall no one.
INLINE_ROWS = 32

Context = grpc.aio.ServicerContext[bytes, bytes]
Response = policy_pb2.ActResponse | policy_pb2.EpisodeResponse | policy_pb2.ScoreResponse
Answer = tuple[Response, Floats, Step, int]


class PolicyService:
    """Handlers take bytes, so that a message which does not parse is refused like any other bad input."""

    def __init__(
        self, name: str, model: Model, metrics: ModelMetrics, workers: ThreadPoolExecutor, recorder: Recorder | None
    ) -> None:
        self._name, self._model, self._metrics, self._workers, self._recorder = name, model, metrics, workers, recorder
        self._inline_bytes = INLINE_ROWS * (4 * model.observation_size + 8)
        self._open_episodes = 0

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Act": grpc.unary_unary_rpc_method_handler(self._guarded(self._act)),
            "Episode": grpc.stream_stream_rpc_method_handler(self._guarded(self._episode)),
            "Score": grpc.unary_unary_rpc_method_handler(self._guarded(self._score)),
            "GetModelInfo": grpc.unary_unary_rpc_method_handler(self._guarded(self._model_info)),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _act(self, message: bytes, _: Context) -> bytes:
        return await self._answer(self._decide_call, message)

    async def _score(self, message: bytes, _: Context) -> bytes:
        return await self._answer(self._decide_proposal, message)

    async def _episode(self, _: object, context: Context) -> None:
        if self._open_episodes >= defaults.MAX_OPEN_EPISODES:
            raise PolicyError(f"The server has its limit of {self._open_episodes} open episodes.", "RESOURCE_EXHAUSTED")
        self._open_episodes += 1
        lanes = Lanes(self._recorder)
        try:
            while isinstance(message := await context.read(), bytes):
                await context.write(await self._answer(partial(self._decide_step, lanes), message))
        finally:
            self._open_episodes -= 1
            lanes.close()

    async def _model_info(self, _message: bytes, _: Context) -> bytes:
        return policy_pb2.GetModelInfoResponse(name=self._name, card=self._model.card).SerializeToString()

    def _rows(self, observation: policy_pb2.Tensor) -> Floats:
        return as_rows(read_tensor(observation, "observation"), "observation", self._model.observation_size)

    def _decide_call(self, message: bytes) -> Answer:
        request, response = policy_pb2.ActRequest.FromString(message), policy_pb2.ActResponse()
        step = self._model.decide(rows := self._rows(request.observation))
        write_step(response.decisions, step, len(request.observation.shape) < 2)
        return response, rows, step, 0

    def _decide_step(self, lanes: Lanes, message: bytes) -> Answer:
        request = policy_pb2.EpisodeRequest.FromString(message)
        rows = self._rows(request.observation)
        applied = read_tensor(request.applied_action, "applied action") if request.HasField("applied_action") else None
        lanes.end(request.ended_lanes)
        lanes.clear(request.cleared_lanes)
        stepped = lanes.of_rows(request.lanes, rows, applied, self._model.action_size)
        alarms_before = sum(bool(lane.suspects) for lane in stepped)
        step, response = self._model.step(rows, stepped), policy_pb2.EpisodeResponse(lanes=request.lanes)
        write_step(response.decisions, step, len(request.observation.shape) < 2)
        return response, rows, step, len(response.decisions.alarms) - alarms_before

    def _decide_proposal(self, message: bytes) -> Answer:
        request, response = policy_pb2.ScoreRequest.FromString(message), policy_pb2.ScoreResponse()
        rows, name = self._rows(request.observation), "proposed action"
        step = self._model.decide(
            rows, actions_for(rows, read_tensor(request.proposed_action, name), name, self._model.action_size)
        )
        write_step(response.decisions, step, len(request.observation.shape) < 2)
        return response, rows, step, 0

    async def _answer(self, decide: Callable[[bytes], Answer], message: bytes) -> bytes:
        started = time.perf_counter()
        if len(message) <= self._inline_bytes:
            response, rows, step, new_alarms = decide(message)
        else:
            loop = asyncio.get_running_loop()
            response, rows, step, new_alarms = await loop.run_in_executor(self._workers, decide, message)
        # Proposals are not decisions: a caller trying odd actions must not look like a policy in trouble.
        if not isinstance(response, policy_pb2.ScoreResponse):
            self._metrics.count_decisions(rows, step, new_alarms, time.perf_counter() - started)
        return response.SerializeToString()

    def _guarded(self, method: Callable[[Any, Context], Awaitable[Any]]) -> Callable[[Any, Context], Awaitable[Any]]:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                return await method(request, context)
            except PolicyError as error:
                refusal = error
            except DecodeError:
                refusal = PolicyError("The request is not a valid message of uwcql.v1.")
            except grpc.aio.BaseError:
                return None  # the client left while its reply was being written
            except Exception:
                logger.exception("A request failed")
                refusal = PolicyError("The server failed; its log has the cause.", "INTERNAL")
            self._metrics.count_error(refusal.code)
            return await context.abort(grpc.StatusCode[refusal.code], str(refusal))

        return guarded
