"""Telling a diverged run from a healthy one."""

import math

from torch import Tensor

from uwcql.trainer.learner import Learner

# How far past a bound is too far to be noise.
MARGIN = 3


def divergence(metrics: dict[str, Tensor], learner: Learner, largest_reward: float) -> str | None:
    """Why the run has diverged, if it has. The metrics are one update's, and all is in normalised units."""
    if not all(math.isfinite(tensor.detach().sum()) for tensor in (*metrics.values(), *learner.parameters())):
        return "its losses or weights are no longer finite"
    # The penalty lifts the data's actions as a reward would.
    largest_gain = max(1.0, largest_reward) + learner.config.conservative_weight
    largest_value = largest_gain / (1 - learner.config.discount)
    if (excess := float(metrics["q_value"].abs().max()) / largest_value) > MARGIN:
        return f"its Q values reach {excess:.3g} times what any policy could earn from these rewards"
    # LayerNorm can keep the values of a broken critic in range, but not their variance.
    if metrics["q_variance"].mean() > largest_value**2 and metrics["critic_loss"] > (MARGIN * largest_gain) ** 2:
        return "its critic no longer fits the data, and is unsure by more than any policy could earn"
    return None
