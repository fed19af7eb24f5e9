"""`surprise`: how far a step lies from what the dynamics model expects."""

from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.dynamics.setpoints import set_from_outside

# The least deviation that an error is measured in. It is above the model's own floor, because a model is surest in
# calm phases, and would take the impact that ends one for a fault.
DEVIATION_FLOOR = 0.07


class Surprise(nn.Module):
    watched: Tensor | None

    def __init__(self, dynamics: DynamicsModel, watched: Tensor | None = None) -> None:
        """`watched` is from `watched_errors`. Without it, every error counts."""
        super().__init__()
        self.dynamics = dynamics
        self.register_buffer("watched", watched)

    def forward(self, observations: Tensor, actions: Tensor, next_observations: Tensor, *context: Tensor) -> Tensor:
        """The model's errors in deviations, as (rows, observation size + action size). Positive is too high.

        The errors of the actions show weak motors and added mass sooner than those of the observations do.
        """
        missed = self.dynamics.errors(observations, actions, next_observations, *context)
        surprise = missed.errors / missed.deviations(DEVIATION_FLOOR)
        return surprise if self.watched is None else surprise * self.watched


def watched_errors(observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor | None:
    """0 for the error of each setpoint, since a new one is no fault, and 1 for the others. None if there is none."""
    is_setpoint = set_from_outside(observations, actions, next_observations) & (next_observations != observations).any(
        0
    )
    return functional.pad(~is_setpoint, (0, actions.shape[1]), value=True).float() if is_setpoint.any() else None
