"""All that a Prometheus scrape reports of an engine."""

import time
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from uwcql.serving.engine.catalog import NamedModel
from uwcql.serving.engine.core import Engine
from uwcql.serving.telemetry.metrics import Labels, counter, gauge

# The counters of these errors are reported from the start, at 0, so that `rate` sees the first error too.
ERROR_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")
MODELLESS_ERROR_CODES = (*ERROR_CODES, "NOT_FOUND", "UNAUTHENTICATED", "UNAVAILABLE")


class EngineMetrics(Collector):
    """Reads the engine's state at each scrape, from the scrape's own thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}  # each model gives its own families, and a name may be reported only once
        for family in self._families():
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return list(merged.values())

    def _families(self) -> Iterator[Metric]:
        errors = {("", code): 0 for code in MODELLESS_ERROR_CODES}
        errors |= {(named.name, code): 0 for named in self._engine.catalog for code in ERROR_CODES}
        for (model, code), count in (errors | dict(self._engine.errors)).items():
            yield counter("uwcql_errors", "Requests refused or failed.", {"model": model, "code": code}, count)
        yield gauge("uwcql_open_episodes", "Streams that are open.", {}, self._engine.admission.open_episodes)
        for named in self._engine.catalog:
            yield from _model_families(named)


def _model_families(named: NamedModel) -> Iterator[Metric]:
    labels = {"model": named.name}
    yield from named.metrics.families(named.file.model.card)
    yield from _alarm_gauges(named, labels)
    for role, file in named.files_by_role().items():
        card = file.model.card
        about = {"algorithm": card.training.algorithm, "dataset": card.dataset.name, "env_id": card.environment.id}
        about |= {"uwcql_version": card.uwcql_version, "version": file.model.version}
        name = "uwcql_shadow_info" if role == "shadow" else "uwcql_model_info"
        yield gauge(name, "The version that new requests get.", labels | about, 1)
        for outcome, count in file.reloads.items():
            yield counter("uwcql_reloads", "Changes of a file.", labels | {"role": role, "outcome": outcome}, count)
    if named.shadow:
        yield from named.shadow.families()
    if named.recorder:
        yield counter("uwcql_recordings_lost", "Episodes that could not be saved.", labels, named.recorder.lost)


def _alarm_gauges(named: NamedModel, labels: Labels) -> Iterator[Metric]:
    episodes = named.open_episodes.copy()  # the event loop goes on changing them
    alarmed = [(lane, model) for lanes, model in episodes.items() for lane in lanes.alarmed()]
    now = time.monotonic()
    fallbacks = [now - lane.alarmed_at for lane, model in alarmed if model.has_fallback]
    sustained = [now - since for lane, _ in alarmed if (since := lane.sustained_since)]
    for name, about, value in (
        ("open_lanes", "Episodes under way.", sum(map(len, episodes))),
        ("active_alarms", "Episodes whose alarm is on.", len(alarmed)),
        ("sustained_alarms", "Those whose evidence is still over the threshold.", len(sustained)),
        ("longest_sustained_alarm_seconds", "The longest that such evidence has lasted.", max(sustained, default=0)),
        ("active_fallbacks", "Episodes that get the fallback action.", len(fallbacks)),
        ("longest_fallback_seconds", "The longest that one of them has got it.", max(fallbacks, default=0)),
    ):
        yield gauge(f"uwcql_{name}", about, labels, value)
