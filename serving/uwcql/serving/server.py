"""Starting and stopping a server."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from uwcql.client.protocol import SERVICE
from uwcql.serving.engine.admission import WORKERS, Admission
from uwcql.serving.engine.catalog import Catalog
from uwcql.serving.options import File, ServerOptions
from uwcql.serving.telemetry.exposition import start_metrics
from uwcql.serving.transports.grpc import access
from uwcql.serving.transports.grpc.open_inference import OpenInferenceService
from uwcql.serving.transports.grpc.service import PolicyService
from uwcql.support import defaults

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

logger = logging.getLogger(__name__)

# A client that leaves a ping unanswered for this long is dead, and its streams are freed.
KEEPALIVE_MS = 10_000
# Clients may send keepalives this often. gRPC's own limit is 5 minutes, and it disconnects those that pass it.
LEAST_CLIENT_KEEPALIVE_MS = 500
# What calls get to finish in, once the episodes are over.
LAST_CALLS_SECONDS = 1.0
# Its status stays SERVING while the server drains, so that a liveness probe does not cut the grace period short.
LIVENESS_SERVICE = "liveness"

Result = TypeVar("Result")


class PolicyServer:
    """Serves policy files from a background thread, from construction until `close`.

    A policy is a path or NAME=PATH, and `options` are the fields of `ServerOptions`. Port 0 picks a free port.
    """

    def __init__(self, policies: Sequence[File] | File = defaults.POLICY_FILE, **options: Any) -> None:
        self._options = settings = ServerOptions(**options)
        self._catalog = Catalog(policies, settings)
        self._servers: list[grpc.aio.Server] = []
        self.health_address: str | None = None
        with ExitStack() as stack:
            self._catalog.start(stack)
            self._loop = new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, name="uwcql-server", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._gate = Admission(stack.enter_context(ThreadPoolExecutor(WORKERS, "uwcql-worker")))
            stack.callback(lambda: self._on_loop(self._stop()))
            self._on_loop(self._start())
            self.metrics_url = start_metrics(
                self._catalog, self._gate, settings.metrics_host, settings.metrics_port, stack
            )
            self._stack = stack.pop_all()
        self.default_card = self._catalog.find("").file.model.card
        versions = {served.name: served.file.model.version for served in self._catalog}
        logger.info("serving", extra={"address": self.address, "metrics": self.metrics_url, "models": versions})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Report NOT_SERVING, refuse new episodes, and stop when the open ones have ended and are saved.

        That may take as long as the grace period.
        """
        if self._gate.is_draining:
            return
        with self._stack:  # so that Ctrl-C ends the wait, and the server still stops in good order
            self._on_loop(self._begin_draining())
            logger.info("draining", extra={"open_episodes": self._gate.open_episodes, "grace": self._options.grace})
            deadline = time.monotonic() + self._options.grace
            while self._gate.open_episodes and time.monotonic() < deadline:
                time.sleep(0.01)
            logger.info("stopping", extra={"open_episodes": self._gate.open_episodes})
            self._on_loop(self._stop())
            for recorder in self._catalog.recorders():
                recorder.wait_until_saved(deadline - time.monotonic())

    def unsaved_recordings(self) -> int:
        """After `close`: how many episodes the `record` option lost."""
        return sum(recorder.unsaved() for recorder in self._catalog.recorders())

    def _on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self) -> None:
        options, catalog, gate = self._options, self._catalog, self._gate
        self._health = health.aio.HealthServicer()
        for name in (SERVICE, LIVENESS_SERVICE):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        server = self._new_server([] if options.token is None else [access.TokenCheck(options.token, gate)])
        server.add_generic_rpc_handlers(
            [PolicyService(catalog, gate).handler(), OpenInferenceService(catalog, gate).handler()]
        )
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self.address = access.listen(server, options)
        await server.start()
        if options.health_port is not None:  # in plaintext, which is all that Kubernetes' probes speak
            server = self._new_server([])
            host = access.resolve(defaults.HOST if options.host.startswith(access.UNIX) else options.host)
            self.health_address = access.join(
                host, access.bind(server, access.join(host, options.health_port), "--health-port")
            )
            await server.start()

    def _new_server(self, interceptors: list[Any]) -> grpc.aio.Server:
        options = (
            ("grpc.so_reuseport", 0),  # or a second server would silently share a busy port
            ("grpc.max_receive_message_length", self._catalog.largest_request()),
            ("grpc.keepalive_time_ms", KEEPALIVE_MS),
            ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
            ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", LEAST_CLIENT_KEEPALIVE_MS),
            ("grpc.keepalive_permit_without_calls", 1),
        )
        self._servers.append(server := grpc.aio.server(interceptors=interceptors, options=options))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        return server

    async def _begin_draining(self) -> None:
        self._gate.is_draining = True
        for name in ("", SERVICE):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    async def _stop(self) -> None:
        for server in self._servers:
            await server.stop(None if self._gate.open_episodes else LAST_CALLS_SECONDS)
        # Cancelled episodes must get to save their recordings.
        if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unfinished, timeout=LAST_CALLS_SECONDS)
