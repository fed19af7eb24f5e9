"""`surprise`: how far a step lies from what the dynamics model expects."""

from torch import Tensor, nn

from uwcql.trainer.dynamics.model import DynamicsModel

# The least deviation that an error is measured in. It is above the model's own floor, because a model is surest in
# calm phases, and would take the impact that ends one for a fault.
DEVIATION_FLOOR = 0.07


class Surprise(nn.Module):
    def __init__(self, dynamics: DynamicsModel) -> None:
        super().__init__()
        self.dynamics = dynamics

    def forward(self, observations: Tensor, actions: Tensor, next_observations: Tensor, *context: Tensor) -> Tensor:
        """The model's errors in deviations, as (rows, observation size + action size). Positive is too high.

        The errors of the actions show weak motors and added mass sooner than those of the observations do.
        """
        missed = self.dynamics.errors(observations, actions, next_observations, *context)
        return missed.errors / missed.deviations(DEVIATION_FLOOR)
