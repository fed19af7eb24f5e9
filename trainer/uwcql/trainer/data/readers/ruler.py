"""How far apart observations are, which shows what follows from what in a log."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uwcql.trainer.data.episodes import Integers

# A smaller distance is only rounding.
SAME = 1e-4
_SAMPLE = 2000


def some(rows: Integers, most: int = _SAMPLE) -> Integers:
    """Up to `most` of the rows, the same ones each time. A fixed stride could fall in step with the episodes."""
    return rows if len(rows) <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def typical(distances: NDArray[np.float64], quantile: float = 0.5) -> float:
    return float(np.quantile(distances, quantile)) if distances.size else 0.0


class Ruler:
    """Measures the mean difference of two observations, with each sensor's usual range as 1. A hole adds nothing."""

    def __init__(self, observations: NDArray[Any]) -> None:
        self._observations = observations

    def __call__(self, first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            differences = np.abs(np.subtract(first, second, dtype=np.float64))
        differences[~np.isfinite(differences)] = 0
        distances: NDArray[np.float64] = differences @ self._weights
        return distances

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        sample = self._observations[some(np.arange(len(self._observations)))].astype(np.float64)
        ranges = np.ones(sample.shape[1])
        for index, column in enumerate(sample.T):
            if (known := column[np.isfinite(column)]).size:
                usual = np.ptp(np.quantile(known, [0.05, 0.95])) or np.ptp(known) or 1
                ranges[index] = max(usual, np.abs(np.median(known)) / 100)  # so that rounding stays below SAME
        return 1 / (ranges * len(ranges))
