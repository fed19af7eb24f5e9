"""Choosing some of the steps: those that training leaves out, or as many as calibration needs."""

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.policy_pb2 import TrainingSummary
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import Dataset

HELD_OUT_SHARE, MAX_HELD_OUT_STEPS = 0.1, 50_000
# A choice has at least this many parts, so that no one mood of a plant stands for all of them.
LEAST_PARTS = 10
# A stretch is long enough for the alarm's evidence to settle.
STRETCH_STEPS = 200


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


def stretches_needed(dataset: Dataset, steps: float) -> int:
    """How many stretches to take `steps` in, or 0 if the episodes are short enough to take whole ones."""
    if steps >= len(dataset.rewards) or steps >= LEAST_PARTS * dataset.usual_length():
        return 0
    return min(max(LEAST_PARTS, int(steps) // STRETCH_STEPS), int(steps) // LEAST_PARTS)


def choose_steps(dataset: Dataset, steps: float, stretches: int, seed: int) -> Flags:
    """A flag for each step. About `steps` are True: whole episodes, or so many `stretches` if that is not 0.

    Each stretch lies at a random place in its own share of the log. Even spacing could keep time with a daily cycle.
    """
    if stretches:
        shares = np.diff(np.linspace(0, len(dataset.rewards), stretches + 1).astype(int))
        taken = np.full(stretches, int(steps) // stretches)
        before = np.random.default_rng(seed).integers(shares - taken + 1)
    else:
        shares, taken = dataset.episode_lengths, chosen_lengths(dataset.episode_lengths, steps, seed)
        before = shares - taken
    parts = np.column_stack([before, taken, shares - taken - before])
    return np.tile([False, True, False], len(shares)).repeat(parts.ravel())


def held_out_steps(dataset: Dataset) -> float:
    return min(HELD_OUT_SHARE * len(dataset.rewards), MAX_HELD_OUT_STEPS)


def held_out_rows(dataset: Dataset, training: TrainingSummary) -> Flags:
    return choose_steps(dataset, held_out_steps(dataset), training.held_out_stretches, training.seed)
