"""The one event loop that a server's transports and engine run on."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from typing import Any, Self

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


class LoopThread:
    """An event loop that runs on a thread of its own for the length of a `with` block."""

    def __init__(self) -> None:
        self._loop = new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="uwcql-server", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the loop, from another thread, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
