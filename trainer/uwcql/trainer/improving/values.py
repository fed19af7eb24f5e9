"""The value of an imagined state: what the policy would earn after a short rollout has ended."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.networks.layers import Smooth
from uwcql.trainer.optimizers.soap import Soap

WIDTH, LEARNING_RATE, RISING_STEPS, TARGET_RATE = 128, 1e-2, 10, 0.5
# An error counts as an outlier beyond this many units.
OUTLIER = 3


class Values(nn.Module):
    def __init__(
        self, state_size: int, usual: float, unit: float, ends: tuple[float, float], generator: torch.Generator
    ) -> None:
        """Values start near `usual`, differ by about `unit`, and cannot lie past `ends`."""
        super().__init__()
        self._usual, self._unit, self._ends, self._precision = usual, unit, ends, getattr(torch, cpu_precision())
        # Its last layer does not start at 0: SOAP would get no first basis for the others, and then a huge step.
        self.network = Smooth([state_size, WIDTH, WIDTH, 1], generator)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = Soap(list(self.network.parameters()), self._precision)

    def forward(self, states: Tensor) -> Tensor:
        """From (steps, lanes, state size) to (steps, lanes)."""
        return self._of(self.target, states).clamp(*self._ends)

    def fit(self, states: Tensor, returns: Tensor, weights: Tensor, progress: float) -> None:
        """One update. `progress` is the share of the updates that have been made."""
        errors = (self._of(self.network, states) - returns) / self._unit
        losses = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=OUTLIER)
        rising = min(1, (int(self.optimizer.steps) + 1) / RISING_STEPS)
        self.optimizer.minimize((weights * losses).mean(), LEARNING_RATE * rising * (1 - 0.8 * progress))
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.network.parameters()], TARGET_RATE)

    def _of(self, network: Smooth, states: Tensor) -> Tensor:
        outputs: Tensor = network(states.flatten(0, 1).to(self._precision))
        return outputs.view(states.shape[:2]) * self._unit + self._usual
