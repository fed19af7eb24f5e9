"""Calls to a uwcql server."""

import queue
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, Step, observation_array
from uwcql.client.wire import read_step
from uwcql.protos import defaults, policy_pb2, policy_pb2_grpc
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import as_floats, write_tensor

MAX_TIMEOUT_SECONDS = 86_400
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy
    ("grpc.max_receive_message_length", defaults.MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit another's failed connection
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class _Closing(AbstractContextManager[Any]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...


class PolicyClient(_Closing):
    """A connection to a server. Each call or step has `timeout` seconds, and every failure is a `PolicyError`."""

    def __init__(self, address: str = defaults.ADDRESS, timeout: float = defaults.TIMEOUT_SECONDS) -> None:
        if not isinstance(address, str) or ":" not in address or address.startswith(("http://", "https://")):
            raise PolicyError(f"{address!r} is not an address like {defaults.ADDRESS}.")
        if timeout is None or not 0 < timeout <= MAX_TIMEOUT_SECONDS:
            raise PolicyError(f"The timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds, not {timeout}.")
        self.address = address
        self.timeout = timeout
        self._channel = grpc.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._stub = policy_pb2_grpc.PolicyServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    @cached_property
    def card(self) -> policy_pb2.ModelCard:
        """The model card, as it was when first asked for."""
        return self.info().card

    def info(self) -> policy_pb2.GetModelInfoResponse:
        """The served model's `name` and `card`."""
        with self._failures():
            info: policy_pb2.GetModelInfoResponse
            info = self._stub.GetModelInfo(policy_pb2.GetModelInfoRequest(), timeout=self.timeout)
            return info

    def check_health(self) -> None:
        """Raise unless the standard health service reports SERVING."""
        with self._failures():
            stub = health_pb2_grpc.HealthStub(self._channel)
            status = stub.Check(health_pb2.HealthCheckRequest(), timeout=self.timeout).status
        if status != health_pb2.HealthCheckResponse.SERVING:
            raise PolicyError(f"The server at {self.address} is shutting down.", "UNAVAILABLE")

    def act(self, observation: Observation) -> Step:
        request = policy_pb2.ActRequest()
        write_tensor(request.observation, observation_array(observation, self))
        with self._failures():
            return read_step(self._stub.Act(request, timeout=self.timeout).decisions)

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        request = policy_pb2.ScoreRequest()
        write_tensor(request.observation, observation_array(observation, self))
        write_tensor(request.proposed_action, as_floats(proposed_action, "proposed action"))
        with self._failures():
            return read_step(self._stub.Score(request, timeout=self.timeout).decisions)

    def episode(self) -> "RemoteEpisode":
        """Open a stream, which is faster than a call for each step. Close it, or use it in a `with`."""
        with self._failures():
            return RemoteEpisode(self)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error.code(), error.details()) from None
        except ValueError as error:  # how grpcio reports a closed channel
            raise PolicyError(f"The client of {self.address} is closed ({error})", "FAILED_PRECONDITION") from None

    def _explain(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        messages = {
            grpc.StatusCode.UNAVAILABLE: f"No server answers at {self.address}. Is `uwcql serve` running there?",
            grpc.StatusCode.DEADLINE_EXCEEDED: f"The server at {self.address} gave no answer in {self.timeout:g} s.",
            grpc.StatusCode.UNIMPLEMENTED: f"The server at {self.address} is not a uwcql server.",
            grpc.StatusCode.CANCELLED: f"The call to {self.address} was cancelled: the server or the client closed.",
        }
        return PolicyError(messages.get(code) or details or code.name, code.name)


class RemoteEpisode(_Closing):
    """One stream, for one thread at a time. A failed step ends it."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self._requests: queue.SimpleQueue[policy_pb2.EpisodeRequest | None] = queue.SimpleQueue()
        self._call: Any = client._stub.Episode(iter(self._requests.get, None))
        self._ended: list[int] = []
        self._cleared: list[int] = []
        self._deadline: float | None = None
        self._failure: PolicyError | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._cancel_when_late, daemon=True).start()

    def act(self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None) -> Step:
        if self._closed.is_set():
            reason = f" It failed earlier: {self._failure}" if self._failure else ""
            raise PolicyError(f"This episode has ended; open a new one.{reason}", "FAILED_PRECONDITION")
        request = policy_pb2.EpisodeRequest(
            lanes=_lane_ids(lanes), ended_lanes=self._ended, cleared_lanes=self._cleared
        )
        write_tensor(request.observation, observation_array(observation, self._client))
        if applied_action is not None:
            write_tensor(request.applied_action, as_floats(applied_action, "applied action"))
        self._ended, self._cleared = [], []

        self._deadline = time.monotonic() + self._client.timeout
        try:
            self._requests.put(request)
            response = next(self._call)
        except BaseException as error:
            # Even after Ctrl-C: the reply still under way would be taken for the next step's.
            self.close()
            if not isinstance(error, grpc.RpcError | StopIteration):
                raise
            self._failure = self._failure or self._client._explain(self._call.code(), self._call.details())
            raise self._failure from None
        self._deadline = None
        return read_step(response.decisions)

    def reset(self, lanes: Sequence[int] = (0,)) -> None:
        self._ended += _lane_ids(lanes)

    def clear_alarm(self, lanes: Sequence[int] = (0,)) -> None:
        self._cleared += _lane_ids(lanes)

    def close(self) -> None:
        self._closed.set()
        self._requests.put(None)
        self._call.cancel()

    def _cancel_when_late(self) -> None:
        """gRPC has deadlines only for a whole stream. This wakes once in each timeout, so steps pay nothing."""
        pause = self._client.timeout
        while not self._closed.wait(pause):
            deadline = self._deadline
            pause = self._client.timeout if deadline is None else deadline - time.monotonic()
            if pause <= 0:
                self._failure = self._client._explain(grpc.StatusCode.DEADLINE_EXCEEDED)
                self.close()


def _lane_ids(lanes: Sequence[int]) -> list[int]:
    try:
        return policy_pb2.EpisodeRequest(lanes=lanes).lanes[:]
    except (TypeError, ValueError):
        raise PolicyError("Lanes must be a list of whole numbers from 0 to 2**32 - 1.") from None
