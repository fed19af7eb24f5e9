"""The alarm rule: when the level of evidence that a policy file reports is too high, and which sensors to blame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Calibration, ModelCard
from uwcql.protos.tensors import Floats, as_floats
from uwcql.support import defaults

# The false-alarm rate is the chance of an alarm within this many healthy steps.
RATE_STEPS = 1000
# An alarm names at most this many sensors.
MAX_SUSPECTS = 3

Fallback = Sequence[float] | float


@dataclass(frozen=True)
class AlarmSettings:
    """How readily the alarm fires, and the action that replaces the policy's while it is on.

    A `fallback_action` of one number is used for every action dimension.
    """

    false_alarm_rate: float = defaults.FALSE_ALARM_RATE
    fallback_action: Fallback | None = None

    def __post_init__(self) -> None:
        if not 0 < self.false_alarm_rate < 1:
            raise UwcqlError(
                f"The false-alarm rate must lie between 0 and 1, as 0.01 for 1%, not {self.false_alarm_rate}."
            )

    def threshold(self, calibration: Calibration) -> float:
        """The level that raises the alarm: `RATE_STEPS` healthy steps exceed it with the chance `false_alarm_rate`."""
        allowed = -math.log1p(-self.false_alarm_rate) / RATE_STEPS
        return calibration.tail_start * math.pow(max(1, calibration.tail_rate / allowed), calibration.tail_scale)

    def fallback(self, card: ModelCard) -> Floats | None:
        """The fallback action, if there is one, checked against the policy's action size and bounds."""
        if self.fallback_action is None:
            return None
        action = as_floats(self.fallback_action, "fallback action").ravel()
        low, high = np.array([card.action_low, card.action_high], np.float32)
        if action.size not in (1, card.action_size):
            raise UwcqlError(f"The fallback action has {action.size} values, and the policy's has {card.action_size}.")
        if not ((low <= action) & (action <= high)).all():
            raise UwcqlError(f"The fallback action {action} is not within the action bounds, {low} to {high}.")
        return action


def suspects(evidence_by_sensor: Floats, names: Sequence[str]) -> tuple[str, ...]:
    """The names of the sensors with the most evidence against them, worst first."""
    return tuple(names[index] for index in np.argsort(-evidence_by_sensor, kind="stable")[:MAX_SUSPECTS].tolist())
