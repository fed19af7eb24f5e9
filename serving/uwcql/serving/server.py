"""Putting a server together from its engine, transports and metrics, and stopping them in order."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from uwcql.serving.engine.catalog import Catalog
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.scraping import EngineMetrics
from uwcql.serving.options import File, ServerOptions
from uwcql.serving.telemetry.listener import serve_metrics
from uwcql.serving.transports.event_loop import LoopThread
from uwcql.serving.transports.grpc.listener import GrpcListener
from uwcql.support import defaults

logger = logging.getLogger(__name__)

# How long calls that are under way get to finish, once the episodes are over.
LAST_CALLS_SECONDS = 1.0


class PolicyServer:
    """Serves policy files from a background thread, from construction until `close`.

    A policy is a path or NAME=PATH, and `options` are the fields of `ServerOptions`. Port 0 picks a free port.
    """

    def __init__(self, policies: Sequence[File] | File = defaults.POLICY_FILE, **options: Any) -> None:
        self._options = settings = ServerOptions(**options)
        self._catalog = Catalog(policies, settings)
        with ExitStack() as stack:
            self._catalog.start(stack)
            self._loop = stack.enter_context(LoopThread())
            engine = stack.enter_context(Engine(self._catalog))
            self._admission, self._grpc = engine.admission, GrpcListener(engine, settings)
            stack.callback(lambda: self._loop.run(self._stop()))
            self._loop.run(self._grpc.start())
            self.metrics_url = serve_metrics(EngineMetrics(engine), settings.metrics_host, settings.metrics_port, stack)
            self._stack = stack.pop_all()
        self.address, self.health_address = self._grpc.address, self._grpc.health_address
        self.default_card = self._catalog.default.file.model.card
        versions = {named.name: named.file.model.version for named in self._catalog}
        logger.info("serving", extra={"address": self.address, "metrics": self.metrics_url, "models": versions})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Report NOT_SERVING, refuse new episodes, and stop when the open ones have ended and are saved.

        That may take as long as the grace period.
        """
        admission, grace = self._admission, self._options.grace
        if admission.is_draining:
            return
        with self._stack:  # so that Ctrl-C ends the wait, and the server still stops in good order
            self._loop.run(self._begin_draining())
            logger.info("draining", extra={"open_episodes": admission.open_episodes, "grace": grace})
            deadline = time.monotonic() + grace
            while admission.open_episodes and time.monotonic() < deadline:
                time.sleep(0.01)
            logger.info("stopping", extra={"open_episodes": admission.open_episodes})
            self._loop.run(self._stop())
            for recorder in self._catalog.recorders():
                recorder.wait_until_saved(deadline - time.monotonic())

    def unsaved_recordings(self) -> int:
        """After `close`: how many episodes the `record` option lost."""
        return sum(recorder.unsaved() for recorder in self._catalog.recorders())

    async def _begin_draining(self) -> None:
        self._admission.is_draining = True
        await self._grpc.report_not_serving()

    async def _stop(self) -> None:
        await self._grpc.stop(None if self._admission.open_episodes else LAST_CALLS_SECONDS)
        # Cancelled episodes must get to save their recordings.
        if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unfinished, timeout=LAST_CALLS_SECONDS)
