"""The blocking client."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.blocking_stream import BlockingStream
from uwcql.client.endpoint import Endpoint
from uwcql.client.episode_state import EpisodeState, SentStep
from uwcql.client.policy import Observation, SplitSteps, Step
from uwcql.client.protocol import HEALTH_CHECK, SERVICE, Attempts, Connection
from uwcql.client.settings import ClientSettings
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoRequest, GetModelInfoResponse, ModelCard

# After a fork, the parent's channels are kept here, so that they are never freed.
_inherited: list[grpc.Channel] = []


def _close_channel(channel: grpc.Channel, process: int) -> None:
    if process != os.getpid():
        _inherited.append(channel)
    else:  # the collector may run in one of gRPC's own threads, where closing would wait for itself
        threading.Thread(target=channel.close, daemon=True).start()


class _Connections:
    """A client's current connection, and the earlier ones that its episodes still use. Each closes once unused."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._current: Connection | None = None
        self._in_use = weakref.WeakValueDictionary[int, Connection]()

    def current(self) -> Connection:
        connection = self._current
        if not connection or connection.is_inherited():
            connection = self._current = Connection(self._endpoint.open_channel(grpc))
            self._in_use[id(connection)] = connection
            weakref.finalize(connection, _close_channel, connection.channel, connection.process).atexit = False
        return connection

    def leave_if_spent(self, connection: Connection, failure: PolicyError) -> None:
        if connection is self._current and connection.is_spent(failure):
            self._current = None

    def close(self) -> None:
        connections, self._current = list(self._in_use.copy().values()), None
        for connection in connections:
            if not connection.is_inherited():
                connection.channel.close()


class PolicyClient(ClientSettings):
    """A `Policy` on a server, which threads may share.

    Each call or step has `timeout` seconds, and every failure is a `PolicyError`.
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._connections = _Connections(self._endpoint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._endpoint.is_closed = True
        self._connections.close()

    @property
    def card(self) -> ModelCard:
        """The model card. It is fetched again once a reply shows that the server's model has changed."""
        if self._endpoint.known.is_outdated():
            try:
                self._fetch_info()
            except PolicyError:
                if self._endpoint.known.is_empty():  # otherwise use the last card: an error handler may need its bounds
                    raise
        return self._endpoint.known.show()

    def info(self) -> GetModelInfoResponse:
        """The served model's `name`, `version` and `card`, and the `names` of all the server's models.

        From now on, the client takes arrays to be in that card's order of columns.
        """
        info = self._fetch_info()
        self._endpoint.known.accept()
        return info

    def check_health(self) -> None:
        """Raise unless the standard health service reports SERVING."""
        self._endpoint.check_serving(self._call(HEALTH_CHECK, b""))

    def act(self, observation: Observation) -> Step:
        self._prepare_for(observation)
        reply = self._call(f"/{SERVICE}/Act", self._endpoint.request(observation))
        return self._endpoint.read_reply(reply)

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        self._prepare_for(observation)
        reply = self._call(f"/{SERVICE}/Score", self._endpoint.request(observation, proposed_action))
        return self._endpoint.read_reply(reply)

    def episode(self) -> "RemoteEpisode":
        """A new episode, which has an alarm and is faster than calls. Close it, or use it in a `with`."""
        return RemoteEpisode(self._endpoint, self._connections, self._prepare_for)

    def _prepare_for(self, observation: Observation) -> None:
        """Fetch the model card if it is needed to read this observation by name."""
        if self._endpoint.known.is_needed_for(observation):
            self._fetch_info()

    def _fetch_info(self) -> GetModelInfoResponse:
        request = GetModelInfoRequest(model=self.model).SerializeToString()
        self._endpoint.known.learn(
            info := GetModelInfoResponse.FromString(self._call(f"/{SERVICE}/GetModelInfo", request))
        )
        return info

    def _call(self, method: str, request: bytes) -> bytes:
        attempts = Attempts(time.monotonic() + self._endpoint.timeout)
        while True:
            connection = self._connections.current()
            try:
                call = connection.channel.unary_unary(method)
                reply: bytes = call(request, timeout=attempts.seconds_left, metadata=self._endpoint.metadata)
                connection.has_answered = True
                return reply
            except grpc.RpcError as error:
                failure = self._endpoint.explain(error.code(), error.details())
            except ValueError:  # how grpcio reports a channel that another thread has closed
                raise self._endpoint.explain(grpc.StatusCode.CANCELLED) from None
            self._connections.leave_if_spent(connection, failure)
            time.sleep(attempts.pause_after(failure))


class RemoteEpisode(EpisodeState, SplitSteps):
    """An `Episode` on a server, for one thread at a time.

    It opens a stream at its first step, and another whenever that one is lost.
    """

    def __init__(
        self, endpoint: Endpoint, connections: _Connections, prepare_for: Callable[[Observation], None]
    ) -> None:
        super().__init__(endpoint)
        self._connections, self._prepare_for = connections, prepare_for
        self._stream: BlockingStream | None = None
        self._waiting: deque[SentStep] = deque()
        self._failures: deque[PolicyError] = deque()  # what `receive` raises for sends behind one that failed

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
        self._prepare_for(observation)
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
        """Wait for the oldest waiting step's reply, reconnecting while its deadline allows."""
        deadline, attempts = self._waiting[0].deadline, None
        while True:
            stream = self._stream
            if not stream or stream.connection.is_inherited():
                stream = self._connect(self._waiting)
            try:
                return stream.receive(deadline)
            except PolicyError as failure:
                self._drop_stream()
                self._connections.leave_if_spent(stream.connection, failure)
                attempts = attempts or Attempts(deadline)
                time.sleep(attempts.pause_after(failure))

    def _connect(self, steps: Sequence[SentStep]) -> BlockingStream:
        """Open a new stream that resumes the episode, and send `steps` on it."""
        self._drop_stream()
        stream = self._stream = BlockingStream(self._endpoint, self._connections.current(), self._heartbeat)
        for index, step in enumerate(steps):
            stream.send(step.content if index else step.content + self._opening())
        return stream

    def _give_up_stream(self, error: BaseException) -> None:
        """Fail all waiting steps. Each keeps its own `receive`, which raises, so no answer goes to the wrong one."""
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
