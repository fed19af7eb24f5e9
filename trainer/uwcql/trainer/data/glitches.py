"""Glitches: readings so far out that one of them, a spike of noise say, would drown a sensor's real variation."""

import numpy as np

from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.sentinels import rows_with, sentinels_by_column

# A reading is a glitch if it lies beyond the middle 98% of its column by this many times that range.
GLITCH_RANGES = 5
_QUANTILE_ROWS = 50_000


def plausible_range(observations: Floats) -> tuple[Floats, Floats]:
    """Each column's least and greatest reading that is not a glitch."""
    rows = np.random.default_rng(0).choice(len(observations), min(len(observations), _QUANTILE_ROWS), replace=False)
    low, high = np.quantile(observations[rows], [0.01, 0.99], axis=0).astype(np.float32)
    # A column that is almost always one value has no range to go by.
    margin = np.where(high > low, GLITCH_RANGES * (high - low), np.float32(np.inf))
    return low - margin, high + margin


def rows_without_glitches(observations: Floats, next_observations: Floats, allowance: Floats | float = 0) -> Flags:
    """A mask of the transitions that have no glitch or sentinel in either observation.

    `allowance` widens each column's plausible range.
    """
    low, high = plausible_range(observations)
    low, high = low - allowance, high + allowance
    sentinels = sentinels_by_column(observations, next_observations)
    is_clean: Flags = np.all(
        [
            ((low <= side) & (side <= high)).all(1) & ~rows_with(side, sentinels)
            for side in (observations, next_observations)
        ],
        axis=0,
    )
    return is_clean
