"""The asyncio client."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, Step, by_name, is_labelled
from uwcql.client.protocol import HEALTH_CHECK, SERVICE, Attempts, ClientSettings, EpisodeMessages, read_reply
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoRequest, GetModelInfoResponse, ModelCard
from uwcql.protos.tensors import Floats, as_floats


class AsyncPolicyClient(ClientSettings):
    """`PolicyClient` with its calls awaited. It belongs to the event loop that first uses it."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._current: grpc.aio.Channel | None = None
        self._users: Counter[grpc.aio.Channel] = Counter()
        self._card: ModelCard | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_closed, self._current = True, None
        for channel in list(self._users):
            await channel.close(None)

    async def info(self) -> GetModelInfoResponse:
        request = GetModelInfoRequest(model=self.model).SerializeToString()
        return GetModelInfoResponse.FromString(await self._call(f"/{SERVICE}/GetModelInfo", request))

    async def check_health(self) -> None:
        self._check_serving(await self._call(HEALTH_CHECK, b""))

    async def act(self, observation: Observation) -> Step:
        return read_reply(await self._call(f"/{SERVICE}/Act", self._request(await self._array(observation))))

    async def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        request = self._request(await self._array(observation), proposed_action)
        return read_reply(await self._call(f"/{SERVICE}/Score", request))

    def episode(self) -> "AsyncEpisode":
        return AsyncEpisode(self)

    async def _array(self, observation: Observation) -> Floats:
        if not is_labelled(observation):
            return as_floats(observation, "observation")
        self._card = self._card or (await self.info()).card
        return by_name(observation, self._card)

    def _borrow(self) -> grpc.aio.Channel:
        channel = self._current = self._current or self._open_channel(grpc.aio)
        self._users[channel] += 1
        return channel

    async def _give_back(self, channel: grpc.aio.Channel, failure: PolicyError | None) -> None:
        if failure and failure.code == "UNAVAILABLE" and channel is self._current:
            self._current = None  # a balancer may lead a new connection to another replica
        self._users[channel] -= 1
        if not self._users[channel] and channel is not self._current:
            del self._users[channel]
            await channel.close(None)

    async def _call(self, method: str, request: bytes) -> bytes:
        attempts = Attempts(self.timeout)
        while True:
            channel, failure = self._borrow(), None
            try:
                call: Any = channel.unary_unary(method)
                reply: bytes = await call(request, timeout=attempts.seconds_left, metadata=self._metadata)
                return reply
            except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
                failure = self._explain_awaited(error)
            finally:
                await self._give_back(channel, failure)
            await asyncio.sleep(attempts.pause_after(failure))

    def _explain_awaited(self, error: grpc.aio.AioRpcError | asyncio.CancelledError) -> PolicyError:
        """grpc.aio reports a closed channel as if the waiting task had been cancelled."""
        if isinstance(error, grpc.aio.AioRpcError):
            return self._explain(error.code(), error.details())
        if (task := asyncio.current_task()) and task.cancelling():
            raise error
        return self._explain(grpc.StatusCode.CANCELLED)


class AsyncEpisode(EpisodeMessages):
    """One stream, for one task at a time. It opens at the first step, and a failed step ends it."""

    def __init__(self, client: AsyncPolicyClient) -> None:
        super().__init__(client.model)
        self._client = client
        self._call: Any = None
        self._is_stepping = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if self._call:
            with suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(self._call.cancel)

    async def act(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> Step:
        observations = await self._client._array(observation)
        if self._is_stepping:
            raise PolicyError(
                "A step of this episode is under way. Await it, or use another episode.", "FAILED_PRECONDITION"
            )
        request, self._is_stepping = self._request(observations, lanes, applied_action), True
        try:
            return self._step(
                await (self._exchange(request, self._client.timeout) if self._call else self._begin(request))
            )
        except BaseException as error:  # even if cancelled: the reply under way would be taken for the next step's
            self._end(error)
            await self._drop_stream(error if isinstance(error, PolicyError) else None)
            raise
        finally:
            self._is_stepping = False

    async def close(self) -> None:
        self._end(None)
        await self._drop_stream(None)

    async def _begin(self, request: bytes) -> bytes:
        attempts, self._loop = Attempts(self._client.timeout), asyncio.get_running_loop()
        while True:
            self._channel = self._client._borrow()
            self._call = self._channel.stream_stream(f"/{SERVICE}/Episode")(metadata=self._client._metadata)
            try:
                return await self._exchange(request, attempts.seconds_left)
            except PolicyError as failure:
                await self._drop_stream(failure)
                await asyncio.sleep(attempts.pause_after(failure))

    async def _exchange(self, request: bytes, seconds: float) -> bytes:
        call = self._call
        try:
            async with asyncio.timeout(seconds):
                try:
                    await call.write(request)
                except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
                    if await call.code() is grpc.StatusCode.INTERNAL:  # how it reports a lost connection
                        raise self._client._explain(grpc.StatusCode.UNAVAILABLE) from None
                if isinstance(reply := await call.read(), bytes):
                    return reply
                raise self._client._explain(await call.code(), await call.details())
        except TimeoutError:
            raise self._client._explain(grpc.StatusCode.DEADLINE_EXCEEDED) from None
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            raise self._client._explain_awaited(error) from None

    async def _drop_stream(self, failure: PolicyError | None) -> None:
        call, self._call = self._call, None
        if call:
            call.cancel()
            await self._client._give_back(self._channel, failure)
