"""The blocking client."""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, SplitSteps, Step, observation_array
from uwcql.client.protocol import HEALTH_CHECK, SERVICE, Attempts, ClientSettings, EpisodeMessages, read_reply
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoRequest, GetModelInfoResponse, ModelCard


class _Connection:
    """A channel that closes once neither its client nor any episode needs it."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        # The collector may run in one of gRPC's own threads, where closing would wait for itself.
        weakref.finalize(self, lambda: threading.Thread(target=channel.close, daemon=True).start()).atexit = False


class PolicyClient(ClientSettings):
    """Each call or step has `timeout` seconds, and every failure is a `PolicyError`. Threads may share a client."""

    _current: _Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed, connection, self._current = True, self._current, None
        if connection:
            connection.channel.close()

    @cached_property
    def card(self) -> ModelCard:
        """The model card, as it was when first asked for."""
        return self.info().card

    def info(self) -> GetModelInfoResponse:
        """The served model's `name`, `version` and `card`, and the `names` of all."""
        request = GetModelInfoRequest(model=self.model).SerializeToString()
        return GetModelInfoResponse.FromString(self._call(f"/{SERVICE}/GetModelInfo", request))

    def check_health(self) -> None:
        """Raise unless the standard health service reports SERVING."""
        self._check_serving(self._call(HEALTH_CHECK, b""))

    def act(self, observation: Observation) -> Step:
        return read_reply(self._call(f"/{SERVICE}/Act", self._request(observation_array(observation, self))))

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        request = self._request(observation_array(observation, self), proposed_action)
        return read_reply(self._call(f"/{SERVICE}/Score", request))

    def episode(self) -> "RemoteEpisode":
        """A stream, which has memory and is faster than calls. Close it, or use it in a `with`."""
        return RemoteEpisode(self)

    def _connection(self) -> _Connection:
        connection = self._current = self._current or _Connection(self._open_channel(grpc))
        return connection

    def _call(self, method: str, request: bytes) -> bytes:
        attempts = Attempts(self.timeout)
        while True:
            connection = self._connection()
            try:
                call: Any = connection.channel.unary_unary(method)
                reply: bytes = call(request, timeout=attempts.seconds_left, metadata=self._metadata)
                return reply
            except grpc.RpcError as error:
                self._prepare_retry(attempts, self._explain(error.code(), error.details()))
            except ValueError:  # how grpcio reports a channel that another thread has closed
                raise self._explain(grpc.StatusCode.CANCELLED) from None

    def _prepare_retry(self, attempts: Attempts, failure: PolicyError) -> None:
        if failure.code == "UNAVAILABLE":
            self._current = None  # a balancer may lead a new connection to another replica
        time.sleep(attempts.pause_after(failure))


class _Stream:
    """gRPC has deadlines only for a whole stream. A thread checks once in each timeout, so steps pay nothing."""

    def __init__(self, client: PolicyClient, deadline: float) -> None:
        self._client, self._connection = client, client._connection()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send = self._requests.put
        method: Any = self._connection.channel.stream_stream(f"/{SERVICE}/Episode")
        self._call = method(iter(self._requests.get, None), metadata=client._metadata)
        self._deadline: float | None = deadline
        self._was_late, self._closing = False, queue.SimpleQueue[bool]()
        threading.Thread(target=self._cancel_when_late, daemon=True).start()

    def receive(self) -> bytes:
        self._deadline = self._deadline or time.monotonic() + self._client.timeout
        try:
            reply: bytes = next(self._call)
        except (grpc.RpcError, StopIteration):
            self.close()
            code = grpc.StatusCode.DEADLINE_EXCEEDED if self._was_late else self._call.code()
            raise self._client._explain(code, self._call.details()) from None
        self._deadline = None
        return reply

    def close(self) -> None:
        """It only signals, so the garbage collector may call it from any thread."""
        self._closing.put(True)

    def _cancel_when_late(self) -> None:
        while not self._was_late:
            deadline = self._deadline
            pause = self._client.timeout if deadline is None else deadline - time.monotonic()
            self._was_late = pause <= 0
            with suppress(queue.Empty):
                self._closing.get(timeout=max(0, pause))
                break
        self._requests.put(None)
        self._call.cancel()


class RemoteEpisode(EpisodeMessages, SplitSteps):
    """One stream, for one thread at a time. It opens at the first step, and a failed step ends it."""

    def __init__(self, client: PolicyClient) -> None:
        super().__init__(client.model)
        self._client = client
        self._stream: _Stream | None = None
        self._first_reply = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def send(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> None:
        request = self._request(observation_array(observation, self._client), lanes, applied_action)
        if self._stream:
            self._stream.send(request)
        else:  # the first step may have to be tried again, so it waits for its answer
            self._first_reply = self._or_end(lambda: self._begin(request))
        self.unanswered += 1

    def receive(self) -> Step:
        self._check_open()
        self._count_answer()
        assert self._stream
        reply, self._first_reply = self._first_reply or self._or_end(self._stream.receive), b""
        return self._step(reply)

    def _or_end(self, wait: Callable[[], bytes]) -> bytes:
        try:
            return wait()
        except BaseException as error:  # even after Ctrl-C: the reply under way would be taken for the next step's
            self._end(error)
            self.close()
            raise

    def close(self) -> None:
        self._end(None)
        if self._stream:
            self._stream.close()
        self._stream, self.unanswered = None, 0

    def _begin(self, request: bytes) -> bytes:
        attempts = Attempts(self._client.timeout)
        while True:
            self._stream = _Stream(self._client, time.monotonic() + attempts.seconds_left)
            self._stream.send(request)
            try:
                return self._stream.receive()
            except PolicyError as failure:
                self._client._prepare_retry(attempts, failure)
