"""The blocking client."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.blocking_stream import BlockingStream
from uwcql.client.episode_state import EpisodeState, SentStep
from uwcql.client.policy import Observation, SplitSteps, Step
from uwcql.client.protocol import HEALTH_CHECK, SERVICE, Attempts, ClientSettings, Connection
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoRequest, GetModelInfoResponse, ModelCard

# After a fork, the parent's channels are kept here, so that they are never freed.
_inherited: list[grpc.Channel] = []


def _close_channel(channel: grpc.Channel, process: int) -> None:
    if process != os.getpid():
        _inherited.append(channel)
    else:  # the collector may run in one of gRPC's own threads, where closing would wait for itself
        threading.Thread(target=channel.close, daemon=True).start()


class PolicyClient(ClientSettings):
    """Each call or step has `timeout` seconds, and every failure is a `PolicyError`. Threads may share a client."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._current: Connection | None = None
        self._connections = weakref.WeakValueDictionary[int, Connection]()  # episodes may still be on earlier ones

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        connections, self._current = list(self._connections.copy().values()), None
        for connection in connections:
            if not connection.is_inherited():
                connection.channel.close()

    @property
    def card(self) -> ModelCard:
        """The model card. It is fetched again once a reply shows that the server's model has changed."""
        if self._known.is_outdated():
            try:
                self._fetch_info()
            except PolicyError:
                if self._known.is_empty():  # or else the last one serves: an error's handler may need its bounds
                    raise
        return self._known.show()

    def info(self) -> GetModelInfoResponse:
        """The served model's `name`, `version` and `card`, and the `names` of all. It accepts that card's columns."""
        info = self._fetch_info()
        self._known.accept()
        return info

    def check_health(self) -> None:
        """Raise unless the standard health service reports SERVING."""
        self._check_serving(self._call(HEALTH_CHECK, b""))

    def act(self, observation: Observation) -> Step:
        self._prepare_for(observation)
        return self._read_reply(self._call(f"/{SERVICE}/Act", self._request(observation)))

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        self._prepare_for(observation)
        return self._read_reply(self._call(f"/{SERVICE}/Score", self._request(observation, proposed_action)))

    def episode(self) -> "RemoteEpisode":
        """A stream, which has memory and is faster than calls. Close it, or use it in a `with`."""
        return RemoteEpisode(self)

    def _prepare_for(self, observation: Observation) -> None:
        if self._known.is_needed_for(observation):
            self._fetch_info()

    def _fetch_info(self) -> GetModelInfoResponse:
        request = GetModelInfoRequest(model=self.model).SerializeToString()
        self._known.learn(info := GetModelInfoResponse.FromString(self._call(f"/{SERVICE}/GetModelInfo", request)))
        return info

    def _connection(self) -> Connection:
        """It closes once neither this client nor any episode needs it."""
        connection = self._current
        if not connection or connection.is_inherited():
            connection = self._current = Connection(self._open_channel(grpc))
            self._connections[id(connection)] = connection
            weakref.finalize(connection, _close_channel, connection.channel, connection.process).atexit = False
        return connection

    def _call(self, method: str, request: bytes) -> bytes:
        attempts = Attempts(time.monotonic() + self.timeout)
        while True:
            connection = self._connection()
            try:
                call = connection.channel.unary_unary(method)
                reply: bytes = call(request, timeout=attempts.seconds_left, metadata=self._metadata)
                connection.has_answered = True
                return reply
            except grpc.RpcError as error:
                failure = self._explain(error.code(), error.details())
            except ValueError:  # how grpcio reports a channel that another thread has closed
                raise self._explain(grpc.StatusCode.CANCELLED) from None
            self._leave_if_spent(connection, failure)
            time.sleep(attempts.pause_after(failure))

    def _leave_if_spent(self, connection: Connection, failure: PolicyError) -> None:
        if connection is self._current and connection.is_spent(failure):
            self._current = None


class RemoteEpisode(EpisodeState, SplitSteps):
    """For one thread at a time. It opens a stream at its first step, and another whenever that one is lost."""

    def __init__(self, client: PolicyClient) -> None:
        super().__init__(client)
        self._client = client
        self._stream: BlockingStream | None = None
        self._waiting: deque[SentStep] = deque()
        self._failures: deque[PolicyError] = deque()  # for the sends that were given up with an earlier one

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._stream:
            self._stream.close_soon()

    def send(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> None:
        self._check_open()
        self._client._prepare_for(observation)
        sent = self._new_step(observation, lanes, applied_action)
        if self._stream and self._stream.is_usable():
            self._stream.send(sent.content)
        elif not self._waiting:  # or else the old stream's last replies must be received first
            self._connect([sent])
        self._waiting.append(sent)
        self.unanswered += 1

    def receive(self) -> Step:
        self._check_open()
        self._count_answer()
        if self._failures:
            raise self._failures.popleft()
        try:
            reply = self._oldest_reply()
        except BaseException as error:  # even after Ctrl-C: the reply under way would be taken for the next step's
            self._give_up_stream(error)
            raise
        return self._take_reply(self._waiting.popleft(), reply)

    def close(self) -> None:
        self._is_closed, self.unanswered = True, 0
        self._drop_stream()

    def _oldest_reply(self) -> bytes:
        deadline, attempts = self._waiting[0].deadline, None
        while True:
            stream = self._stream
            if not stream or stream.connection.is_inherited():
                stream = self._connect(self._waiting)
            try:
                return stream.receive(deadline)
            except PolicyError as failure:
                self._drop_stream()
                self._client._leave_if_spent(stream.connection, failure)
                attempts = attempts or Attempts(deadline)
                time.sleep(attempts.pause_after(failure))

    def _connect(self, steps: Sequence[SentStep]) -> BlockingStream:
        self._drop_stream()
        stream = self._stream = BlockingStream(self._client, self._client._connection(), self._heartbeat)
        for index, step in enumerate(steps):
            stream.send(step.content if index else step.content + self._opening())
        return stream

    def _give_up_stream(self, error: BaseException) -> None:
        """Each later `send` still has its own `receive`, so that no answer goes to the wrong one."""
        self._drop_stream()
        cause = (
            error if isinstance(error, PolicyError) else PolicyError("An earlier step was interrupted.", "CANCELLED")
        )
        self._failures.extend(PolicyError(str(cause), cause.code) for _ in range(len(self._waiting) - 1))
        while self._waiting:
            self._give_up(self._waiting.popleft(), error)

    def _forget_failed_sends(self) -> None:
        self.unanswered -= len(self._failures)
        self._failures.clear()

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()
