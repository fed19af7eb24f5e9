"""From a policy's trial to a word on whether it is better: than the log, or than a safer policy."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from uwcql.protos.tensors import Doubles
from uwcql.trainer.judging.judge import Judge, Trial

LEAST_SUPPORT = 0.85
# A model's values may be off by this share, and a rough one's by the second more. If episodes can end, it is the
# third: a fall once in a thousand steps costs much, and is too rare for a model to foresee.
LEAST_ALLOWANCE, ROUGH_ALLOWANCE, ENDING_ALLOWANCE = 0.03, 0.02, 0.09
# A policy that learned in one half of the ensemble is flattered by the other half too, where their faults are alike.
LEARNED_ALLOWANCE = 0.03
# A policy may move each actuator this many times as far as the log did.
MOST_TRAVEL = 3.0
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


def estimate_from(trial: Trial, judge: Judge) -> Estimate:
    (value, error), behaviour = mean_and_error(trial.cautious, judge.luck), judge.behaviour
    is_supported = trial.support >= LEAST_SUPPORT
    most, most_error = mean_and_error(trial.plain if is_supported else trial.hopeful, judge.luck)
    allowed = _allowance(judge) * judge.scale(behaviour)
    low, high = value - STANDARD_ERRORS * error - allowed, max(value, most) + STANDARD_ERRORS * most_error + allowed
    change = f"{abs(value - behaviour) / judge.scale(behaviour):.0%} {'more' if value > behaviour else 'less'}"

    verdict: Literal["better", "worse", "unknown"] = "unknown"
    if judge.check.failure:
        reason = f"the dynamics model failed its check: {judge.check.failure}"
    elif high < behaviour:
        verdict, reason = "worse", "even at best it earns less than the log"
    elif low > behaviour and trial.support >= LEAST_SUPPORT / 2:
        verdict, reason = "better", f"it earns about {change} than the log, and more even at worst"
    elif not is_supported:
        reason = f"the policy leaves what the model knows: {1 - trial.support:.0%} of its steps are in doubt"
    else:
        reason = f"it earns about {change} than the log, which is within the estimate's error"
    return Estimate(
        *(value, (low, high), behaviour, judge.behaviour_interval, trial.support, is_supported),
        *(judge.discount, judge.horizon, verdict, reason),
    )


def prefers(bold: Trial, safe: Trial, judge: Judge) -> tuple[bool, str]:
    """Whether the `bold` policy surely beats the `safe` one, and why or why not."""
    if judge.check.failure:
        return False, f"the dynamics model failed its check: {judge.check.failure}"
    scale = judge.scale(float(safe.plain.mean()))
    gain, error = mean_and_error((bold.cautious - safe.plain) / scale, judge.luck * 0)
    needed = _allowance(judge) + LEARNED_ALLOWANCE * judge.check.roughness + STANDARD_ERRORS * error
    if gain <= needed and bold.support < LEAST_SUPPORT:
        return (
            False,
            f"the improved policy leaves what the model knows: {1 - bold.support:.0%} of its steps are in doubt",
        )
    if gain <= needed:
        return False, f"the improved policy earns {gain:+.1%} in the judging model, and {needed:+.1%} would be sure"
    if (travel := float(bold.travel.max())) > MOST_TRAVEL:
        return False, f"the improved policy moves an actuator {travel:.1f} times as far as the log did"
    return True, f"it earns {gain:.0%} more than the cloned one in a model that it was not trained in"


def _allowance(judge: Judge) -> float:
    """The share by which the model's values may be off."""
    rough = ENDING_ALLOWANCE if judge.world.endings.occur else ROUGH_ALLOWANCE
    return LEAST_ALLOWANCE + rough * judge.check.roughness


def mean_and_error(values: Doubles, luck: Doubles) -> tuple[float, float]:
    """The mean of `values` and its standard error, without what they owe to `luck`, whose true mean is 0."""
    centred = luck - luck.mean()
    slope = np.clip(centred @ values / (centred @ centred), 0, 1) if centred.any() else 0
    corrected = values - slope * luck
    return float(corrected.mean()), float(corrected.std(ddof=1) / len(values) ** 0.5)
