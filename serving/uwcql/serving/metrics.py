"""The server's Prometheus metrics."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from uwcql.protos.policy_pb2 import Decisions, ModelCard


def _one_two_five(first_power: int, last_power: int) -> list[float]:
    return [float(f"{digit}e{power}") for power in range(first_power, last_power + 1) for digit in (1, 2, 5)]


UNCERTAINTY_BUCKETS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 1.0]
NOVELTY_BUCKETS = [0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1000.0]
# The variance is in squared reward units, which differ by orders of magnitude between tasks.
Q_VARIANCE_BUCKETS = _one_two_five(-4, 6)
DURATION_BUCKETS = [25e-6, 50e-6, 75e-6, 1e-4, 1.5e-4, 2e-4, 3e-4, 5e-4, *_one_two_five(-3, -1), 1.0]
ERROR_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")


class _Histogram:
    """Lighter than prometheus_client's, which takes a lock and walks its buckets for each row of a batch."""

    def __init__(self, name: str, documentation: str, bounds: list[float]) -> None:
        self._name, self._documentation, self._bounds = name, documentation, bounds
        self.counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, values: Sequence[float], times: int = 1) -> None:
        for value in values:
            self.counts[bisect_left(self._bounds, value)] += times
            self._sum += value * times

    def family(self, model: str) -> Metric:
        family = HistogramMetricFamily(self._name, self._documentation, labels=["model"])
        edges = [*map(floatToGoString, self._bounds), "+Inf"]
        family.add_metric([model], list(zip(edges, accumulate(self.counts), strict=True)), self._sum)
        return family


class ModelMetrics(Collector):
    """Written by the server's event loop alone, and read by scrapes. Every histogram counts decisions (rows)."""

    def __init__(self, model: str, card: ModelCard) -> None:
        self._model = model
        self._info = {
            "algorithm": card.training.algorithm,
            "dataset": card.dataset.name,
            "env_id": card.environment.id,
            "uwcql_version": card.uwcql_version,
        }
        self._uncertainty = _Histogram("uwcql_uncertainty", "Calibrated uncertainty, 0 to 1.", UNCERTAINTY_BUCKETS)
        self._novelty = _Histogram("uwcql_novelty", "Unfamiliarity; about 1 on the training data.", NOVELTY_BUCKETS)
        self._q_variance = _Histogram("uwcql_q_variance", "Variance of the Q value.", Q_VARIANCE_BUCKETS)
        self._duration = _Histogram(
            "uwcql_request_duration_seconds", "Server time of the request that held the decision.", DURATION_BUCKETS
        )
        self._histograms = [self._uncertainty, self._novelty, self._duration]
        if "q_variance" not in card.absent_outputs:
            self._histograms.append(self._q_variance)
        self._errors = Counter(dict.fromkeys(ERROR_CODES, 0))

    def count_decisions(self, decisions: Decisions, seconds: float) -> None:
        self._uncertainty.observe(decisions.uncertainty)
        self._novelty.observe(decisions.novelty)
        self._q_variance.observe(decisions.q_variance)
        self._duration.observe((seconds,), times=len(decisions.uncertainty))

    def count_error(self, code: str) -> None:
        self._errors[code] += 1

    def collect(self) -> Iterator[Metric]:
        info = InfoMetricFamily("uwcql_model", "The model being served.", labels=["model"])
        info.add_metric([self._model], self._info)
        decisions = CounterMetricFamily("uwcql_decisions", "Actions served: one for each row.", labels=["model"])
        decisions.add_metric([self._model], sum(self._duration.counts))
        errors = CounterMetricFamily("uwcql_errors", "Requests refused or failed.", labels=["model", "code"])
        for code, count in self._errors.items():
            errors.add_metric([self._model, code], count)
        yield from (info, decisions, errors)
        for histogram in self._histograms:
            yield histogram.family(self._model)
