"""Whether episodes reached their goal, in environments that say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uwcql.evaluator.statistics import share_interval

# Gymnasium-Robotics' Fetch and hand tasks use the first, and its mazes and Adroit tasks the second.
INFO_KEYS = ("is_success", "success")


@dataclass(frozen=True)
class Success:
    """Success rates at the end of an episode and at any step, with their 95% intervals.

    An episode can reach its goal and lose it again. Benchmarks differ on whether that counts, so both are here.
    """

    episodes: list[bool]
    rate: float
    interval: tuple[float, float]
    any_step_rate: float
    any_step_interval: tuple[float, float]


def reported_success(info: Mapping[str, Any]) -> bool | None:
    """Whether one step's `info` reports success. None if it has no single flag or number under `INFO_KEYS`."""
    for value in (info[key] for key in INFO_KEYS if key in info):
        if isinstance(value, int | float | np.generic | np.ndarray):
            flag = np.asarray(value)
            if flag.size == 1 and flag.dtype.kind in "biuf":
                return bool(flag.item() >= 1)  # a fraction is only progress
    return None


def success_of(at_end: Sequence[bool | None], at_any_step: Sequence[bool]) -> Success | None:
    """The success rates of these episodes, or None if none of them reported an outcome.

    Otherwise an episode that reported nothing is a failure, since some environments report only successes.
    """
    if all(outcome is None for outcome in at_end):
        return None
    episodes, count = list(map(bool, at_end)), len(at_end)
    ended, reached = sum(episodes), sum(at_any_step)
    return Success(
        episodes, ended / count, share_interval(ended, count), reached / count, share_interval(reached, count)
    )
