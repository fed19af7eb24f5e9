"""The limits on how much work a server takes on at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

from uwcql.protos import limits
from uwcql.protos.errors import SHUTTING_DOWN, PolicyError

# Up to this many rows are decided on the event loop, where they take a millisecond at most and
# need no hand-off between threads. Larger requests go to a worker, so that they stall no one.
INLINE_ROWS = 32


class Admission:
    """Counts open episodes, lanes and large requests, and refuses more than `limits` allows.

    Only the event loop changes it, so it needs no lock.
    """

    def __init__(self, workers: Executor) -> None:
        self._workers, self._large_requests = workers, 0
        self.open_episodes = self._open_lanes = 0
        self.is_draining = False

    def admit_episode(self) -> None:
        if self.is_draining:
            raise PolicyError(SHUTTING_DOWN, "UNAVAILABLE")
        if self.open_episodes >= limits.MAX_OPEN_EPISODES:
            raise PolicyError(f"The server has its limit of {self.open_episodes} open episodes.", "RESOURCE_EXHAUSTED")
        self.open_episodes += 1

    def release_episode(self) -> None:
        self.open_episodes -= 1

    def count_lanes(self, change: int) -> None:
        if change > 0 and self._open_lanes + change > limits.MAX_SERVER_LANES:
            raise PolicyError(f"The server has its limit of {limits.MAX_SERVER_LANES} lanes.", "RESOURCE_EXHAUSTED")
        self._open_lanes += change

    async def run[Result](self, rows: int, work: Callable[[], Result]) -> Result:
        """Do the `work` of a request: at once if it has few `rows`, and otherwise on a worker thread.

        A large request counts towards the limit until its work is done, even if its client leaves first.
        """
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
