"""Telling a diverged run from a healthy one."""

import math

from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.algorithms.recipes import used_settings

# A value must exceed its bound by this factor to count as divergence, and not as noise.
MARGIN = 3


def divergence(metrics: Metrics, agent: Agent, largest_reward: float) -> str | None:
    """Why the run has diverged, if it has. The metrics are one update's, and all is in normalised units."""
    if not all(math.isfinite(tensor.detach().sum()) for tensor in (*metrics.values(), *agent.parameters())):
        return "its losses or weights are no longer finite"
    if "q_value" not in metrics:
        return None
    # The penalty lifts the data's actions as a reward would.
    settings = used_settings(agent.config)
    largest_gain = (
        max(1.0, largest_reward) + settings.get("conservative_weight", 0) + abs(settings.get("reward_bonus", 0))
    )
    largest_value = largest_gain / (1 - agent.config.discount)
    if (excess := float(metrics["q_value"].abs().max()) / largest_value) > MARGIN:
        return f"its Q values reach {excess:.3g} times what any policy could earn from these rewards"
    # LayerNorm can keep the values of a broken critic in range, but not their variance.
    is_unsure = "q_variance" in metrics and metrics["q_variance"].mean() > largest_value**2
    if is_unsure and metrics["critic_loss"] > (MARGIN * largest_gain) ** 2:
        return "its critic no longer fits the data, and is unsure by more than any policy could earn"
    return None
