"""The Prometheus metrics of one model's decisions."""

import threading

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from uwcql.client.policy import Step
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats


def one_two_five(first_power: int, last_power: int) -> list[float]:
    """Bucket bounds at 1, 2 and 5 times each power of ten in this range."""
    return [float(f"{digit}e{power}") for power in range(first_power, last_power + 1) for digit in (1, 2, 5)]


UNCERTAINTY_BUCKETS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 1.0]
NOVELTY_BUCKETS = [0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1000.0]
# The variance is in squared reward units, which differ by orders of magnitude between tasks.
Q_VARIANCE_BUCKETS = one_two_five(-4, 6)
DURATION_BUCKETS = [25e-6, 50e-6, 75e-6, 1e-4, 1.5e-4, 2e-4, 3e-4, 5e-4, *one_two_five(-3, -1), 1.0]
# Drift is a running mean over about `DRIFT_DECISIONS`. One wild reading counts as `DRIFT_CAP` deviations at most.
DRIFT_DECISIONS, DRIFT_CAP = 1000, 100
# Decisions are tallied this many at a time, or at a scrape, so that each one costs only an append.
TALLIED_TOGETHER = 256

Labels = dict[str, str]


class Histogram:
    """A histogram that counts a whole array at once. prometheus_client's takes a lock and a loop for each value."""

    def __init__(self, name: str, documentation: str, bounds: list[float]) -> None:
        self._name, self._documentation, self._bounds = name, documentation, np.array(bounds)
        self.counts = np.zeros(len(bounds) + 1, np.int64)
        self._sum = 0.0

    def observe(self, values: np.ndarray) -> None:
        self.counts += np.bincount(self._bounds.searchsorted(values), minlength=len(self.counts))
        self._sum += float(values.sum(dtype=np.float64))

    def family(self, labels: Labels) -> Metric:
        family = HistogramMetricFamily(self._name, self._documentation, labels=list(labels))
        edges = [*map(floatToGoString, self._bounds), "+Inf"]
        family.add_metric(
            list(labels.values()), list(zip(edges, self.counts.cumsum().tolist(), strict=True)), self._sum
        )
        return family


def counter(name: str, documentation: str, labels: Labels, value: float) -> Metric:
    family = CounterMetricFamily(name, documentation, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def gauge(name: str, documentation: str, labels: Labels, value: float) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


class ModelMetrics:
    """The counts, histograms and drift of one model name, across its versions. Each row is one decision."""

    def __init__(self, model: str, card: ModelCard) -> None:
        self._labels = {"model": model}
        self._centre, self._deviations = np.array([card.calibration.observation_means, card.observation_deviations])
        self._uncertainty = Histogram("uwcql_uncertainty", "Calibrated uncertainty, 0 to 1.", UNCERTAINTY_BUCKETS)
        self._novelty = Histogram("uwcql_novelty", "Unfamiliarity; about 1 on the training data.", NOVELTY_BUCKETS)
        self._q_variance = Histogram("uwcql_q_variance", "Variance of the Q value.", Q_VARIANCE_BUCKETS)
        self._duration = Histogram(
            "uwcql_request_duration_seconds", "Server time of the request that held the decision.", DURATION_BUCKETS
        )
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

    def families(self, card: ModelCard) -> list[Metric]:
        """The metrics for a scrape. Drift is measured from the healthy means in `card`, the current version's."""
        with self._lock:
            self._tally()
            histograms = [self._uncertainty, self._novelty, self._duration]
            if "q_variance" not in card.absent_outputs:
                histograms.append(self._q_variance)
            decisions = int(self._duration.counts.sum())
            families = [
                counter("uwcql_decisions", "Actions served: one for each row.", self._labels, decisions),
                counter("uwcql_alarms", "Alarms raised.", self._labels, self._alarms),
                *(histogram.family(self._labels) for histogram in histograms),
            ]
            means = self._centre + self._drift * self._deviations
        drifts = (means - card.calibration.observation_means) / card.observation_deviations
        about = "The recent mean less the healthy mean, in deviations."
        named = zip(card.observation_names, drifts.tolist(), strict=True)
        return families + [
            gauge("uwcql_observation_drift", about, self._labels | {"dimension": name}, drift) for name, drift in named
        ]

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
        offsets = (rows - self._centre) / self._deviations
        weight = 1 - (1 - 1 / DRIFT_DECISIONS) ** len(rows)
        self._drift += weight * (offsets.clip(-DRIFT_CAP, DRIFT_CAP).mean(0) - self._drift)
