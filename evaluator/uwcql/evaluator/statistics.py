"""Confidence intervals."""

from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def confidence_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean. None for a single value."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    margin = critical_t(len(values) - 1) * float(np.std(values, ddof=1)) / len(values) ** 0.5
    return mean - margin, mean + margin


def critical_t(freedom: int) -> float:
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle)^(freedom - 1) on a finite range.
    # Summing that here spares users a SciPy install for one number.
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:])))
