"""The demo's picture: one episode with a fault and without."""

from pathlib import Path

from matplotlib.figure import Figure

from uwcql.client import Policy
from uwcql.evaluator.digits import number
from uwcql.evaluator.fault_spec import FaultSpec
from uwcql.evaluator.watching import watch
from uwcql.support import defaults
from uwcql.support.atomic_files import staged

HEALTHY, FAULTY = "#8a94a0", "#c2410c"


def plot_fault(policy: Policy, fault: FaultSpec, out: Path) -> None:
    card = policy.card
    [healthy] = watch(policy, card.environment, [defaults.SEED])
    [faulty] = watch(policy, card.environment, [defaults.SEED], fault.wrapper(card))
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(1, 2))
    for episode, colour, label in ((faulty, FAULTY, str(fault)), (healthy, HEALTHY, "the same episode, healthy")):
        upper.plot(episode.uncertainty, color=colour, linewidth=1)
        earned = number(episode.total_reward, abs(healthy.total_reward - faulty.total_reward))
        lower.plot(episode.alarm_level, color=colour, linewidth=1, label=f"{label}: return {earned}")
    for axes in (upper, lower):
        axes.axvline(fault.step, color="black", linewidth=0.8, linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
    lower.axhline(1, color="black", linewidth=0.8, linestyle="--", label="the alarm's threshold")
    outcome = "no alarm" if faulty.alarm_step is None else f"the alarm fires at step {faulty.alarm_step}"
    upper.set(ylabel="uncertainty", title=f"{card.environment.id}: a fault at step {fault.step}, and {outcome}")
    lower.set(xlabel="step", ylabel="alarm level", ylim=(0, None))
    lower.legend(loc="upper left", frameon=False, fontsize="small")
    with staged(out) as path:
        figure.savefig(path, dpi=110)
