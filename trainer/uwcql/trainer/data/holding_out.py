"""Choosing some of the episodes: those that training leaves out, or as many as calibration needs."""

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import Dataset

HELD_OUT_SHARE, MAX_HELD_OUT_STEPS = 0.1, 50_000


def chosen_lengths(lengths: NDArray[np.int64], steps: float, seed: int) -> NDArray[np.int64]:
    """How many steps to take from the end of each episode: random whole ones, about `steps` in all.

    If too few are that short, the end of the longest makes up the rest.
    """
    if lengths.sum() <= steps:
        return lengths
    order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths))
    fitting = order[lengths[order] <= steps]
    whole = fitting[np.cumsum(lengths[fitting]) <= steps]
    chosen = np.zeros_like(lengths)
    chosen[whole] = lengths[whole]
    if (missing := int(steps) - chosen.sum()) > steps / 2:
        others = order[chosen[order] == 0]
        chosen[others[lengths[others].argmax()]] = missing
    return chosen


def choose_episodes(dataset: Dataset, steps: float, seed: int) -> Flags:
    """A flag for each step: whether `chosen_lengths` takes it."""
    chosen = chosen_lengths(dataset.episode_lengths, steps, seed)
    left_and_taken = np.column_stack([dataset.episode_lengths - chosen, chosen])
    return np.tile([False, True], len(chosen)).repeat(left_and_taken.ravel())


def held_out_rows(dataset: Dataset, seed: int) -> Flags:
    return choose_episodes(dataset, min(HELD_OUT_SHARE * len(dataset.rewards), MAX_HELD_OUT_STEPS), seed)
