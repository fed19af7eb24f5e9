"""What every front end shares: limits on open work, threads for large requests, and one map from errors to statuses."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from uwcql.protos import limits
from uwcql.protos.errors import SHUTTING_DOWN, PolicyError

logger = logging.getLogger(__name__)

# Up to this many rows are decided on the event loop, where they take a millisecond at most and
# need no hand-off between threads. Larger requests go to a worker, so that they stall no one.
INLINE_ROWS = 32
# Enough that a few huge requests leave threads for the merely large.
WORKERS = 8

Context = grpc.aio.ServicerContext[bytes, bytes]
Result = TypeVar("Result")


@dataclass(slots=True)
class Call:
    """A handler sets `model` once it knows which, for the count of errors."""

    context: Context
    model: str = ""


Handler = Callable[[Any, Call], Awaitable[bytes | None]]


class Admission:
    """Used by the event loop alone."""

    def __init__(self, workers: ThreadPoolExecutor) -> None:
        self._workers, self._large_requests = workers, 0
        self.open_episodes = self._open_lanes = 0
        self.is_draining = False
        self.errors: Counter[tuple[str, str]] = Counter()

    def admit_episode(self) -> None:
        if self.is_draining:
            raise PolicyError(SHUTTING_DOWN, "UNAVAILABLE")
        if self.open_episodes >= limits.MAX_OPEN_EPISODES:
            raise PolicyError(f"The server has its limit of {self.open_episodes} open episodes.", "RESOURCE_EXHAUSTED")
        self.open_episodes += 1

    def count_lanes(self, change: int) -> None:
        if change > 0 and self._open_lanes + change > limits.MAX_SERVER_LANES:
            raise PolicyError(f"The server has its limit of {limits.MAX_SERVER_LANES} lanes.", "RESOURCE_EXHAUSTED")
        self._open_lanes += change

    async def run(self, rows: int, work: Callable[[], Result]) -> Result:
        """A large request holds its place until its work is done, even if its client leaves first."""
        if rows <= INLINE_ROWS:
            return work()
        if self._large_requests >= limits.MAX_LARGE_REQUESTS:
            raise PolicyError(f"The server is busy with {self._large_requests} large requests.", "RESOURCE_EXHAUSTED")
        self._large_requests += 1
        running = asyncio.get_running_loop().run_in_executor(self._workers, work)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise
        finally:
            self._large_requests -= 1

    def guarded(self, handler: Handler) -> Callable[[Any, Context], Awaitable[bytes | None]]:
        """Handlers take bytes, so that a message which does not parse is refused like any other bad input."""

        async def guarded(request: Any, context: Context) -> bytes | None:
            call = Call(context)
            try:
                return await handler(request, call)
            except grpc.aio.BaseError:
                return None  # the client left while its reply was being written
            except Exception as error:
                failure = self.count_failure(error, call)
            return await context.abort(grpc.StatusCode[failure.code], str(failure))

        return guarded

    def count_failure(self, error: Exception, call: Call) -> PolicyError:
        """Returns what the client may be told of it."""
        if isinstance(error, DecodeError):
            error = PolicyError("The request is not a valid message for this method.")
        if not isinstance(error, PolicyError):
            logger.error("request failed", exc_info=error, extra={"model": call.model})
            error = PolicyError("The server failed; its log has the cause.", "INTERNAL")
        self.errors[call.model, error.code] += 1
        return error
