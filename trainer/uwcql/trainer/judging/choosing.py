"""Whether to keep an improved policy, or the clone that it started from. Both run in one model, so its bias cancels."""

from collections.abc import Callable

from uwcql.trainer.judging.judge import Judge, Trial
from uwcql.trainer.judging.verdicts import (
    LEAST_ALLOWANCE,
    LEAST_SUPPORT,
    STANDARD_ERRORS,
    failed_check,
    leaves_the_model,
    mean_and_error,
    more_or_less,
)

# A rough model may be off by this share more. It flatters a policy that learned in the other half of the ensemble too,
# where their faults are alike.
ROUGH_ALLOWANCE = 0.05
# A fall once in a thousand steps costs much, and is too rare for a rough model to foresee. So this much more is needed,
# unless the policy wins by as much in a shaken model, where falls are common.
FALL_ALLOWANCE = 0.07
# A policy may move each actuator this many times as far as the log did.
MOST_TRAVEL = 3.0
# The shares of steps past a limit are alike if they differ by this. To mend one, a policy must cut it to this share.
NEGLIGIBLE_BREACH, MENDED = 0.002, 0.7
# A policy may not keep a limit by ending its episodes: they must last this share as long as the clone's.
LEAST_LENGTH = 0.8


def prefers(bold: Trial, safe: Trial, judge: Judge, shaken: Callable[[], tuple[Trial, Trial]]) -> tuple[bool, str]:
    """Whether the `bold` policy surely beats the `safe` one, and why or why not. `shaken` runs both again."""
    if judge.check.failure:
        return False, failed_check(judge)
    breaches = {limit: (share, safe.past_limits[limit]) for limit, share in bold.past_limits.items()}
    for limit, (share, before) in breaches.items():
        if share > before + NEGLIGIBLE_BREACH:
            return False, f"the improved policy breaks {limit} in {share:.1%} of its steps, against {before:.1%}"

    gain, needed = _gain_and_needed(bold, safe, judge)
    for_falls = FALL_ALLOWANCE * judge.check.roughness * judge.world.can_end
    if needed < gain <= needed + for_falls:
        shaken_gain, shaken_needed = _gain_and_needed(*shaken(), judge)
        for_falls *= shaken_gain <= shaken_needed + for_falls
    needed += for_falls

    mended = [limit for limit, (share, before) in breaches.items() if share + NEGLIGIBLE_BREACH < MENDED * before]
    is_sound = bold.support >= LEAST_SUPPORT
    keeps_limits = mended and is_sound and (gain > 0 or bold.length >= LEAST_LENGTH * safe.length)
    if gain <= needed and not keeps_limits:
        small = f"earns {gain:+.1%} in the judging model, and {needed:+.1%} would be sure"
        return False, f"the improved policy {small if is_sound else leaves_the_model(bold)}"
    if (travel := float(bold.travel.max())) > MOST_TRAVEL:
        return False, f"the improved policy moves an actuator {travel:.1f} times as far as the log did"
    if gain <= needed:
        return True, f"it keeps to {', '.join(mended)} better than the cloned one, and earns {more_or_less(gain)}"
    return True, f"it earns {more_or_less(gain)} than the cloned one in a model that it was not trained in"


def _gain_and_needed(bold: Trial, safe: Trial, judge: Judge) -> tuple[float, float]:
    """The `bold` policy's gain as a share, with its doubtful steps counted low, and the gain that would be sure."""
    scale = judge.scale(float(safe.plain.mean()))
    gain, error = mean_and_error((bold.cautious - safe.plain) / scale, judge.luck * 0)
    return gain, LEAST_ALLOWANCE + ROUGH_ALLOWANCE * judge.check.roughness + STANDARD_ERRORS * error
