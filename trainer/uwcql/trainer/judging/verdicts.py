"""From a policy's trial to a word on whether it is better than the log."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from uwcql.protos.tensors import Doubles
from uwcql.trainer.judging.judge import Judge, Trial

LEAST_SUPPORT = 0.85
# A model's values may be off by this share, and a rough one's by the second more.
LEAST_ALLOWANCE, ROUGH_ALLOWANCE = 0.03, 0.02
# If episodes can end, it is this much more instead, in all but an exact model. When a robot falls decides its return,
# and a little roughness is enough to get that wrong.
ENDING_ALLOWANCE, ENDING_ROUGHNESS = 0.17, 0.2
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Estimate:
    """The value of a policy, and that of the logged behaviour. docs/estimating.md explains each field."""

    value: float
    value_interval: tuple[float, float]
    behaviour_value: float
    behaviour_interval: tuple[float, float]
    support: float
    is_supported: bool
    discount: float
    horizon: int
    verdict: Literal["better", "worse", "unknown"]
    reason: str
    past_limits: dict[str, float]
    behaviour_past_limits: dict[str, float]


def estimate_from(trial: Trial, judge: Judge) -> Estimate:
    (value, error), behaviour = mean_and_error(trial.cautious, judge.luck), judge.behaviour
    is_supported = trial.support >= LEAST_SUPPORT
    most, most_error = mean_and_error(trial.plain if is_supported else trial.hopeful, judge.luck)
    allowed = _allowance(judge) * judge.scale(behaviour)
    low, high = value - STANDARD_ERRORS * error - allowed, max(value, most) + STANDARD_ERRORS * most_error + allowed
    earns = f"it earns about {more_or_less((value - behaviour) / judge.scale(behaviour))} than the log"

    verdict: Literal["better", "worse", "unknown"] = "unknown"
    if judge.check.failure:
        reason = failed_check(judge)
    elif high < behaviour:
        verdict, reason = "worse", "even at best it earns less than the log"
    elif low > behaviour and trial.support >= LEAST_SUPPORT / 2:
        if low > mean_and_error(judge.stand_in.cautious, judge.luck)[0]:
            verdict, reason = "better", f"{earns}, and more even at worst"
        else:
            reason = f"{earns}, but not surely more than a copy of the logged controller"
    elif not is_supported:
        reason = f"the policy {leaves_the_model(trial)}"
    else:
        reason = f"{earns}, which is within the estimate's error"
    return Estimate(
        *(value, (low, high), behaviour, judge.behaviour_interval, trial.support, is_supported),
        *(judge.discount, judge.horizon, verdict, reason, trial.past_limits, trial.logged_past_limits),
    )


def more_or_less(gain: float) -> str:
    return f"{abs(gain):.0%} {'more' if gain > 0 else 'less'}"


def leaves_the_model(trial: Trial) -> str:
    return f"leaves what the model knows: {1 - trial.support:.0%} of its steps are in doubt"


def failed_check(judge: Judge) -> str:
    return f"the dynamics model failed its check: {judge.check.failure}"


def _allowance(judge: Judge) -> float:
    """The share by which the model's values may be off."""
    if judge.world.can_end:
        return LEAST_ALLOWANCE + ENDING_ALLOWANCE * min(1, judge.check.roughness / ENDING_ROUGHNESS)
    return LEAST_ALLOWANCE + ROUGH_ALLOWANCE * judge.check.roughness


def mean_and_error(values: Doubles, luck: Doubles) -> tuple[float, float]:
    """The mean of `values` and its standard error, without what they owe to `luck`, whose true mean is 0."""
    centred = luck - luck.mean()
    slope = np.clip(centred @ values / (centred @ centred), 0, 1) if centred.any() else 0
    corrected = values - slope * luck
    return float(corrected.mean()), float(corrected.std(ddof=1) / len(values) ** 0.5)
