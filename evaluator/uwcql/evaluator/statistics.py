"""Confidence intervals."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

CONFIDENCE = 0.95


def confidence_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean. None for a single value."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    margin = critical_t(len(values) - 1) * float(np.std(values, ddof=1)) / len(values) ** 0.5
    return mean - margin, mean + margin


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's interval for a share. Student's would have no width when all or none are hits."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * (hits * (count - hits) / count + z**2 / 4) ** 0.5 / (count + z**2)
    return centre - margin if hits else 0.0, centre + margin if hits < count else 1.0


def critical_t(freedom: int) -> float:
    """The two-sided critical value of Student's t at `CONFIDENCE`, for these degrees of freedom."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle)^(freedom - 1) on a finite range.
    # Summing that here spares users a SciPy install for one number.
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:])))
