"""The gRPC ports: their services, their keepalive settings, and the health that they report."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from uwcql.client.protocol import SERVICE
from uwcql.serving.addresses import host_and_port, resolve
from uwcql.serving.engine.core import Engine
from uwcql.serving.options import ServerOptions
from uwcql.serving.transports.grpc import access
from uwcql.serving.transports.grpc.open_inference import open_inference_service
from uwcql.serving.transports.grpc.service import policy_service
from uwcql.support import defaults

# A client that leaves a ping unanswered for this long is dead, and its streams are freed.
KEEPALIVE_MS = 10_000
# Clients may send keepalives this often. gRPC's own limit is 5 minutes, and it disconnects those that pass it.
LEAST_CLIENT_KEEPALIVE_MS = 500
# A health service that stays SERVING while the server drains, so that a liveness probe lets the grace period run.
LIVENESS_SERVICE = "liveness"


class GrpcListener:
    """Serves an engine over gRPC. Its methods run on the engine's event loop, and `start` sets its addresses."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine, self._options = engine, options
        self._servers: list[grpc.aio.Server] = []
        self.address = ""
        self.health_address: str | None = None

    async def start(self) -> None:
        options, engine = self._options, self._engine
        self._health = health.aio.HealthServicer()
        for name in (SERVICE, LIVENESS_SERVICE):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        server = self._new_server([] if options.token is None else [access.TokenCheck(options.token, engine)])
        server.add_generic_rpc_handlers([policy_service(engine), open_inference_service(engine)])
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self.address = access.listen(server, options)
        await server.start()
        if options.health_port is not None:  # in plaintext, which is all that Kubernetes' probes speak
            server = self._new_server([])
            host = resolve(defaults.HOST if options.host.startswith(access.UNIX) else options.host)
            port = access.bind(server, host_and_port(host, options.health_port), "--health-port")
            self.health_address = host_and_port(host, port)
            await server.start()

    async def report_not_serving(self) -> None:
        for name in ("", SERVICE):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    async def stop(self, seconds: float | None) -> None:
        """Close the ports. Requests under way get `seconds` to finish, or with None are cancelled at once."""
        for server in self._servers:
            await server.stop(seconds)

    def _new_server(self, interceptors: list[Any]) -> grpc.aio.Server:
        options = (
            ("grpc.so_reuseport", 0),  # or a second server would silently share a busy port
            ("grpc.max_receive_message_length", self._engine.catalog.largest_request()),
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
