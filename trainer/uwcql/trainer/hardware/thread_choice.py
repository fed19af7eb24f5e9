"""Choosing how many threads an update gets, while other programs come and go.

Torch's threads spin while they wait for each other. That is fast on free cores, but when one thread has to share its
core, every operation waits for it, and training runs dozens of times slower than on one thread.
"""

import math

# Speed is measured over windows of this many seconds of updates, and the other thread count is retried this often.
WINDOW_SECONDS, RETRY_SECONDS = 0.2, 5.0
# One thread takes over only if it is this much faster, so that a noisy window does not cost the other cores.
ONE_THREAD_MARGIN = 1.2


class ThreadChoice:
    """Times updates, and sets `threads` to 1 or `most`, whichever has lately been faster."""

    def __init__(self, most: int) -> None:
        self.threads, self._most = 1, most
        self._seconds_an_update = {1: math.inf, most: math.inf}
        self._window_seconds, self._window_updates, self._seconds_to_retry = 0.0, 0, 0.0

    def count_update(self, seconds: float) -> None:
        self._window_seconds += seconds
        self._window_updates += 1
        if self._window_seconds < WINDOW_SECONDS:
            return
        paces = self._seconds_an_update
        paces[self.threads] = self._window_seconds / self._window_updates
        self._seconds_to_retry -= self._window_seconds
        self._window_seconds, self._window_updates = 0.0, 0
        best, other = (1, self._most) if paces[1] * ONE_THREAD_MARGIN < paces[self._most] else (self._most, 1)
        self.threads = best
        if self._seconds_to_retry <= 0:
            self.threads, self._seconds_to_retry = other, RETRY_SECONDS
