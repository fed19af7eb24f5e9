"""Starting and stopping the gRPC and metrics listeners."""

import asyncio
import socket
import sys
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError
from uwcql.serving.alarm import AlarmSettings
from uwcql.serving.metrics import ModelMetrics
from uwcql.serving.model import Model
from uwcql.serving.recording import Recorder
from uwcql.serving.service import SERVICE_NAME, PolicyService

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

SHUTDOWN_GRACE_SECONDS = 5.0
SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share a busy port
    ("grpc.max_receive_message_length", defaults.MAX_MESSAGE_BYTES),
)

Result = TypeVar("Result")


class PolicyServer:
    """Serves a policy file from a background thread, from construction until `close`. Port 0 picks a free port."""

    def __init__(
        self,
        policy_file: str | Path = defaults.POLICY_FILE,
        host: str = defaults.HOST,
        port: int = defaults.PORT,
        metrics_port: int = defaults.METRICS_PORT,
        false_alarm_rate: float = defaults.FALSE_ALARM_RATE,
        fallback_action: Sequence[float] | float | None = None,
        record: str | Path | None = None,
    ) -> None:
        if not (0 <= port < 2**16 and 0 <= metrics_port < 2**16):
            raise UwcqlError(f"Ports go from 0 to 65535, and these are {port} and {metrics_port}.")
        name, model = Path(policy_file).stem, Model(Path(policy_file), AlarmSettings(false_alarm_rate, fallback_action))
        metrics = ModelMetrics(name, model.card)
        host = _resolve(host)
        with ExitStack() as stack:
            recorder = Recorder(Path(record), model.observation_size, model.action_size) if record else None
            if recorder:
                stack.callback(recorder.close)
            self._loop = new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, name="uwcql-server", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            workers = stack.enter_context(ThreadPoolExecutor(max_workers=2))

            service = PolicyService(name, model, metrics, workers, recorder)
            self.address = _join(host, self._on_loop(self._start_grpc(service, _join(host, port))))
            stack.callback(lambda: self._on_loop(self._stop_grpc()))
            self.metrics_url = f"http://{_join(host, _start_metrics(metrics, host, metrics_port, stack))}/metrics"
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuse new calls, give open ones a few seconds, and stop."""
        self._stack.close()

    def _on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_grpc(self, service: PolicyService, address: str) -> int:
        self._server = grpc.aio.server(handlers=[service.handler()], options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        await self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise UwcqlError(
                f"Cannot listen on {address}: the port is in use, or the address is not this machine's. "
                "Stop the other server, or choose another --port."
            ) from None
        await self._server.start()
        return port

    async def _stop_grpc(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(SHUTDOWN_GRACE_SECONDS)


def _start_metrics(metrics: ModelMetrics, host: str, port: int, stack: ExitStack) -> int:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, addr=host, registry=registry)
    except OSError as error:
        raise UwcqlError(
            f"Cannot serve metrics on {_join(host, port)}: {error.strerror}. Choose another --metrics-port."
        ) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return server.server_port


def _resolve(host: str) -> str:
    """One address for a name, IPv4 first. Given `localhost`, gRPC would settle for ::1 when 127.0.0.1 is busy."""
    try:
        return str(min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise UwcqlError(f"Cannot listen on the host {host!r}: {error}") from None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
