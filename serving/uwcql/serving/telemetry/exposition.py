"""The metrics listener, and all that a scrape reports."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from uwcql.protos.errors import UwcqlError
from uwcql.serving.engine.admission import Admission
from uwcql.serving.engine.catalog import Catalog, NamedModel
from uwcql.serving.telemetry.metrics import Labels, counter, gauge
from uwcql.serving.transports.grpc.access import join, resolve

# These exist from the start, so that `rate` sees the first of each.
ERROR_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")
MODELLESS_ERROR_CODES = (*ERROR_CODES, "NOT_FOUND", "UNAUTHENTICATED", "UNAVAILABLE")


class _ServerMetrics(Collector):
    def __init__(self, catalog: Catalog, gate: Admission) -> None:
        self._catalog, self._gate = catalog, gate

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for family in self._families():
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return list(merged.values())

    def _families(self) -> Iterator[Metric]:
        errors = {("", code): 0 for code in MODELLESS_ERROR_CODES}
        errors |= {(served.name, code): 0 for served in self._catalog for code in ERROR_CODES}
        for (model, code), count in (errors | dict(self._gate.errors)).items():
            yield counter("uwcql_errors", "Requests refused or failed.", {"model": model, "code": code}, count)
        yield gauge("uwcql_open_episodes", "Streams that are open.", {}, self._gate.open_episodes)
        for served in self._catalog:
            yield from _model_families(served)


def _model_families(served: NamedModel) -> Iterator[Metric]:
    labels = {"model": served.name}
    yield from served.metrics.families(served.file.model.card)
    yield from _alarm_gauges(served, labels)
    for role, file in (("served", served.file), ("shadow", served.shadow_file)):
        if file:
            card = file.model.card
            about = {"algorithm": card.training.algorithm, "dataset": card.dataset.name, "env_id": card.environment.id}
            about |= {"uwcql_version": card.uwcql_version, "version": file.model.version}
            name = "uwcql_model_info" if role == "served" else "uwcql_shadow_info"
            yield gauge(name, "The version that new requests get.", labels | about, 1)
            for outcome, count in file.reloads.items():
                yield counter("uwcql_reloads", "Changes of a file.", labels | {"role": role, "outcome": outcome}, count)
    if served.shadow:
        yield from served.shadow.families()
    if served.recorder:
        yield counter("uwcql_recordings_lost", "Episodes that could not be saved.", labels, served.recorder.lost)


def _alarm_gauges(served: NamedModel, labels: Labels) -> Iterator[Metric]:
    streams = served.open_streams.copy()  # the event loop goes on changing them
    alarmed = [(lane, model) for lanes, model in streams.items() for lane in lanes.alarmed()]
    now = time.monotonic()
    fallbacks = [now - lane.alarmed_at for lane, model in alarmed if model.has_fallback]
    sustained = [now - since for lane, _ in alarmed if (since := lane.sustained_since)]
    for name, about, value in (
        ("open_lanes", "Episodes under way.", sum(map(len, streams))),
        ("active_alarms", "Episodes whose alarm is on.", len(alarmed)),
        ("sustained_alarms", "Those whose evidence is still over the threshold.", len(sustained)),
        ("longest_sustained_alarm_seconds", "The longest that such evidence has lasted.", max(sustained, default=0)),
        ("active_fallbacks", "Episodes that get the fallback action.", len(fallbacks)),
        ("longest_fallback_seconds", "The longest that one of them has got it.", max(fallbacks, default=0)),
    ):
        yield gauge(f"uwcql_{name}", about, labels, value)


def start_metrics(catalog: Catalog, gate: Admission, host: str, port: int, stack: ExitStack) -> str:
    """Returns their URL. Closing `stack` stops the listener."""
    registry, host = CollectorRegistry(), resolve(host)
    registry.register(_ServerMetrics(catalog, gate))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, addr=host, registry=registry)
    except OSError as error:
        raise UwcqlError(
            f"Cannot serve metrics on {join(host, port)}: {error.strerror}. Choose another --metrics-port."
        ) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return f"http://{join(host, server.server_port)}/metrics"
