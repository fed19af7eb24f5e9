"""The server's Prometheus metrics."""

import threading
from collections import Counter
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from uwcql.client.policy import Step
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats


def _one_two_five(first_power: int, last_power: int) -> list[float]:
    return [float(f"{digit}e{power}") for power in range(first_power, last_power + 1) for digit in (1, 2, 5)]


UNCERTAINTY_BUCKETS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 1.0]
NOVELTY_BUCKETS = [0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1000.0]
# The variance is in squared reward units, which differ by orders of magnitude between tasks.
Q_VARIANCE_BUCKETS = _one_two_five(-4, 6)
DURATION_BUCKETS = [25e-6, 50e-6, 75e-6, 1e-4, 1.5e-4, 2e-4, 3e-4, 5e-4, *_one_two_five(-3, -1), 1.0]
ERROR_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")
# Drift is a mean over about this many decisions, and one reading counts for this many deviations at most.
DRIFT_DECISIONS, DRIFT_CAP = 1000, 100
# Decisions are tallied this many at a time, or at a scrape, so that each one costs only an append.
TALLIED_TOGETHER = 256


class _Histogram:
    """prometheus_client's takes a lock and walks its buckets for each row."""

    def __init__(self, name: str, documentation: str, bounds: list[float]) -> None:
        self._name, self._documentation, self._bounds = name, documentation, np.array(bounds)
        self.counts = np.zeros(len(bounds) + 1, np.int64)
        self._sum = 0.0

    def observe(self, values: np.ndarray) -> None:
        self.counts += np.bincount(self._bounds.searchsorted(values), minlength=len(self.counts))
        self._sum += float(values.sum(dtype=np.float64))

    def family(self, model: str) -> Metric:
        family = HistogramMetricFamily(self._name, self._documentation, labels=["model"])
        edges = [*map(floatToGoString, self._bounds), "+Inf"]
        family.add_metric([model], list(zip(edges, self.counts.cumsum().tolist(), strict=True)), self._sum)
        return family


class ModelMetrics(Collector):
    """Every histogram counts decisions (rows)."""

    def __init__(self, model: str, card: ModelCard) -> None:
        self._model, self._card = model, card
        self._uncertainty = _Histogram("uwcql_uncertainty", "Calibrated uncertainty, 0 to 1.", UNCERTAINTY_BUCKETS)
        self._novelty = _Histogram("uwcql_novelty", "Unfamiliarity; about 1 on the training data.", NOVELTY_BUCKETS)
        self._q_variance = _Histogram("uwcql_q_variance", "Variance of the Q value.", Q_VARIANCE_BUCKETS)
        self._duration = _Histogram(
            "uwcql_request_duration_seconds", "Server time of the request that held the decision.", DURATION_BUCKETS
        )
        self._errors = Counter(dict.fromkeys(ERROR_CODES, 0))
        self._alarms, self._drift = 0, np.zeros(card.observation_size)
        self._lock = threading.Lock()
        self._waiting: list[tuple[Floats, Step, float]] = []
        self._waiting_rows = 0

    def count_decisions(self, observations: Floats, step: Step, new_alarms: int, seconds: float) -> None:
        with self._lock:
            self._waiting.append((observations, step, seconds))
            self._waiting_rows += len(observations)
            self._alarms += new_alarms
            if self._waiting_rows >= TALLIED_TOGETHER:
                self._tally()

    def count_error(self, code: str) -> None:
        self._errors[code] += 1

    def collect(self) -> Iterator[Metric]:
        card, model = self._card, self._model
        info = InfoMetricFamily("uwcql_model", "The model being served.", labels=["model"])
        labels = {"algorithm": card.training.algorithm, "dataset": card.dataset.name, "env_id": card.environment.id}
        info.add_metric([model], labels | {"uwcql_version": card.uwcql_version})
        decisions = CounterMetricFamily("uwcql_decisions", "Actions served: one for each row.", labels=["model"])
        alarms = CounterMetricFamily("uwcql_alarms", "Alarms raised.", labels=["model"])
        errors = CounterMetricFamily("uwcql_errors", "Requests refused or failed.", labels=["model", "code"])
        drift = GaugeMetricFamily(
            "uwcql_observation_drift", "Recent mean less healthy mean, in deviations.", labels=["model", "dimension"]
        )
        with self._lock:
            self._tally()
            decisions.add_metric([model], int(self._duration.counts.sum()))
            alarms.add_metric([model], self._alarms)
            for code, count in self._errors.items():
                errors.add_metric([model, code], count)
            for name, value in zip(card.observation_names, self._drift.tolist(), strict=True):
                drift.add_metric([model, name], value)
            histograms = [self._uncertainty, self._novelty, self._duration]
            if "q_variance" not in card.absent_outputs:
                histograms.append(self._q_variance)
            return iter([info, decisions, alarms, errors, drift, *(each.family(model) for each in histograms)])

    def _tally(self) -> None:
        if not self._waiting:
            return
        observations, steps, seconds = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_rows = [], 0
        self._uncertainty.observe(np.concatenate([step.uncertainty for step in steps]))
        self._novelty.observe(np.concatenate([step.novelty for step in steps]))
        if variances := [step.q_variance for step in steps if step.q_variance is not None]:
            self._q_variance.observe(np.concatenate(variances))
        self._duration.observe(np.repeat(seconds, list(map(len, observations))))
        rows = np.concatenate(observations, dtype=np.float64)
        offsets = (rows - self._card.calibration.observation_means) / self._card.observation_deviations
        weight = 1 - (1 - 1 / DRIFT_DECISIONS) ** len(rows)
        self._drift += weight * (offsets.clip(-DRIFT_CAP, DRIFT_CAP).mean(0) - self._drift)
