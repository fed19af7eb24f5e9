"""The HTTP listener that Prometheus scrapes."""

from contextlib import ExitStack

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from uwcql.protos.errors import UwcqlError
from uwcql.serving.addresses import host_and_port, resolve


def serve_metrics(collector: Collector, host: str, port: int, stack: ExitStack) -> str:
    """Serve the metrics of `collector` and of this process until `stack` closes. Returns their URL."""
    registry, host = CollectorRegistry(), resolve(host)
    registry.register(collector)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, addr=host, registry=registry)
    except OSError as error:
        raise UwcqlError(
            f"Cannot serve metrics on {host_and_port(host, port)}: {error.strerror}. Choose another --metrics-port."
        ) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return f"http://{host_and_port(host, server.server_port)}/metrics"
