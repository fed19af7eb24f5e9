"""What the logged behaviour itself earned."""

import numpy as np
from numpy.typing import NDArray

from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.episodes import Episodes

RESAMPLES = 100


def logged_value(
    data: Dataset, starts: NDArray[np.int64], lengths: NDArray[np.int64], discount: float, rng: np.random.Generator
) -> tuple[float, tuple[float, float]]:
    """The mean discounted return of these stretches, and its 95% bootstrap interval.

    One that was cut off early is taken to go on as the others did (Kaplan and Meier). Leaving it out would keep
    only those that crashed, and counting it as it is would leave out its rewards to come.
    """
    stretches = Episodes(lengths)
    stretch, ages = stretches.per_step(np.arange(len(starts))), stretches.ages()
    rows = starts[stretch] + ages
    rewards, falls = data.rewards[rows], data.terminals[rows]

    def value(weights: NDArray[np.float64]) -> float:
        running = np.bincount(ages, weights := weights[stretch])
        survival = np.cumprod([1, *(1 - np.bincount(ages, weights * falls) / running)[:-1]])
        return float((survival * np.bincount(ages, weights * rewards) / running) @ discount ** np.arange(len(running)))

    low, high = np.quantile([value(rng.exponential(size=len(starts))) for _ in range(RESAMPLES)], [0.025, 0.975])
    return value(np.ones(len(starts))), (float(low), float(high))
