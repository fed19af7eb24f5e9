"""The asyncio client."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.endpoint import Endpoint
from uwcql.client.episode_state import EpisodeState, SentStep
from uwcql.client.policy import Observation, Step
from uwcql.client.protocol import HEALTH_CHECK, HEARTBEAT_SECONDS, SERVICE, Attempts, Connection, Heartbeat
from uwcql.client.settings import ClientSettings
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoRequest, GetModelInfoResponse

# A wait that the caller cancels, as `asyncio.wait_for` does, counts against its connection like a missed deadline.
_CALLERS_DEADLINE = PolicyError("The caller stopped waiting.", "DEADLINE_EXCEEDED")


class _Connections:
    """A client's current connection, and the earlier ones that are still borrowed. Each closes once given back."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._current: Connection | None = None
        self.users: Counter[Connection] = Counter()

    def borrow(self) -> Connection:
        connection = self._current = self._current or Connection(self._endpoint.open_channel(grpc.aio))
        _check_process(connection)
        self.users[connection] += 1
        return connection

    async def give_back(self, connection: Connection, failure: PolicyError | None) -> None:
        """`failure` is what the borrower met, if anything. It may mean that later borrowers get a new connection."""
        if failure and connection is self._current and connection.is_spent(failure):
            self._current = None
        self.users[connection] -= 1
        if not self.users[connection] and connection is not self._current:
            del self.users[connection]
            await connection.channel.close(None)

    async def close(self) -> None:
        self._current = None
        for connection in list(self.users):
            if not connection.is_inherited():
                await connection.channel.close(None)


class AsyncPolicyClient(ClientSettings):
    """`PolicyClient` with its calls awaited. It belongs to the event loop that first uses it."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._connections = _Connections(self._endpoint)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._endpoint.is_closed = True
        await self._connections.close()

    async def info(self) -> GetModelInfoResponse:
        info = await self._fetch_info()
        self._endpoint.known.accept()
        return info

    async def check_health(self) -> None:
        self._endpoint.check_serving(await self._call(HEALTH_CHECK, b""))

    async def act(self, observation: Observation) -> Step:
        await self._prepare_for(observation)
        reply = await self._call(f"/{SERVICE}/Act", self._endpoint.request(observation))
        return self._endpoint.read_reply(reply)

    async def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        await self._prepare_for(observation)
        reply = await self._call(f"/{SERVICE}/Score", self._endpoint.request(observation, proposed_action))
        return self._endpoint.read_reply(reply)

    def episode(self) -> "AsyncEpisode":
        return AsyncEpisode(self._endpoint, self._connections, self._prepare_for)

    async def _prepare_for(self, observation: Observation) -> None:
        """Fetch the model card if it is needed to read this observation by name."""
        if self._endpoint.known.is_needed_for(observation):
            await self._fetch_info()

    async def _fetch_info(self) -> GetModelInfoResponse:
        request = GetModelInfoRequest(model=self.model).SerializeToString()
        reply = await self._call(f"/{SERVICE}/GetModelInfo", request)
        self._endpoint.known.learn(info := GetModelInfoResponse.FromString(reply))
        return info

    async def _call(self, method: str, request: bytes) -> bytes:
        attempts = Attempts(time.monotonic() + self._endpoint.timeout)
        while True:
            connection = self._connections.borrow()
            failure: PolicyError | None = _CALLERS_DEADLINE
            try:
                call = connection.channel.unary_unary(method)
                reply: bytes = await call(request, timeout=attempts.seconds_left, metadata=self._endpoint.metadata)
                connection.has_answered, failure = True, None
                return reply
            except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
                failure = self._endpoint.explain(*_status(error))
            finally:
                await self._connections.give_back(connection, failure)
            await asyncio.sleep(attempts.pause_after(failure))


def _status(error: grpc.aio.AioRpcError | asyncio.CancelledError) -> tuple[grpc.StatusCode, str | None]:
    """The status code and details of a failed call. A real cancellation of the task is raised again.

    grpc.aio reports a closed channel as if the waiting task had been cancelled, so the two must be told apart.
    """
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code(), error.details()
    if (task := asyncio.current_task()) and task.cancelling():
        raise error
    return grpc.StatusCode.CANCELLED, None


def _check_process(connection: Connection) -> None:
    if connection.is_inherited():
        raise PolicyError(
            "This client belongs to an event loop in the process that this one was forked from. Make a new one here.",
            "FAILED_PRECONDITION",
        )


class _Stream:
    """One `Episode` call, which takes one step at a time and sends heartbeats while it is idle."""

    def __init__(self, endpoint: Endpoint, connections: _Connections, heartbeat: Heartbeat) -> None:
        self._endpoint, self._connections, self._heartbeat = endpoint, connections, heartbeat
        self.connection, self._loop = connections.borrow(), asyncio.get_running_loop()
        self._call: Any = endpoint.open_stream(self.connection)
        self._is_exchanging = False
        self._last_beat: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    async def exchange(self, request: bytes, deadline: float) -> bytes:
        """Send a step, and return its reply."""
        call, self._is_exchanging = self._call, True
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                if self._last_beat:  # a call takes one write at a time
                    await self._last_beat
                    self._last_beat = None
                await self._write(request)
                if not isinstance(reply := await call.read(), bytes):
                    raise self._endpoint.explain_end_of_stream(await call.code(), await call.details())
        except TimeoutError:
            raise self._endpoint.explain(grpc.StatusCode.DEADLINE_EXCEEDED) from None
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            raise self._endpoint.explain_end_of_stream(*_status(error)) from None
        self._is_exchanging, self.connection.has_answered = False, True
        return reply

    async def close(self, failure: PolicyError | None) -> None:
        self._timer.cancel()
        self._call.cancel()
        await self._connections.give_back(self.connection, failure)

    def close_from_any_thread(self) -> None:
        if not self.connection.is_inherited():
            with suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(lambda: self._loop.create_task(self.close(None)))

    async def _write(self, request: bytes) -> None:
        with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):  # the next read says why
            await self._call.write(request)

    def _beat(self) -> None:
        if self._call.done():
            return
        content = self._heartbeat.content
        if content and not self._is_exchanging and (not self._last_beat or self._last_beat.done()):
            self._last_beat = self._loop.create_task(self._write(content))
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)


class AsyncEpisode(EpisodeState):
    """An episode on a server whose steps are awaited, for one task at a time.

    It opens a stream at its first step, and another whenever that one is lost.
    """

    def __init__(
        self, endpoint: Endpoint, connections: _Connections, prepare_for: Callable[[Observation], Awaitable[None]]
    ) -> None:
        super().__init__(endpoint)
        self._connections, self._prepare_for = connections, prepare_for
        self._stream: _Stream | None = None
        self._is_stepping = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if self._stream:
            self._stream.close_from_any_thread()

    async def act(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> Step:
        await self._prepare_for(observation)
        if self._is_stepping:
            raise PolicyError(
                "A step of this episode is under way. Await it, or use another episode.", "FAILED_PRECONDITION"
            )
        if self._stream:
            _check_process(self._stream.connection)
        self._check_open()
        sent, self._is_stepping = self._new_step(observation, lanes, applied_action), True
        try:
            reply = await self._reply_to(sent)
        except BaseException as error:  # even if cancelled: the reply under way would be taken for the next step's
            self._give_up(sent, error)
            await self._drop_stream(_CALLERS_DEADLINE)
            raise
        finally:
            self._is_stepping = False
        return self._take_reply(sent, reply)

    async def close(self) -> None:
        self._is_closed = True
        await self._drop_stream(None)

    async def _reply_to(self, sent: SentStep) -> bytes:
        """Send a step and wait for its reply, reconnecting while its deadline allows."""
        attempts = None
        while True:
            request = sent.content
            if not self._stream:
                self._check_open()  # another task may have closed it in mid-step
                self._stream = _Stream(self._endpoint, self._connections, self._heartbeat)
                request += self._opening()
            try:
                return await self._stream.exchange(request, sent.deadline)
            except PolicyError as failure:
                await self._drop_stream(failure)
                attempts = attempts or Attempts(sent.deadline)
                await asyncio.sleep(attempts.pause_after(failure))

    async def _drop_stream(self, failure: PolicyError | None) -> None:
        stream, self._stream = self._stream, None
        if stream and not stream.connection.is_inherited():
            await stream.close(failure)
