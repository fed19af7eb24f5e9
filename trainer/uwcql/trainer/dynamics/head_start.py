"""A member of a run's ensemble, as the start of the detector's forward model."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from uwcql.protos.memory import COUNTS
from uwcql.trainer.dynamics.linear import Linear
from uwcql.trainer.networks.layers import Smooth

MAX_ROWS, RIDGE = 50_000, 1e-4


class HeadStart(NamedTuple):
    """The member's `state_dict`, and what it sees of the first rows that the detector is fitted on."""

    member: dict[str, Tensor]
    inputs: Tensor

    @classmethod
    def of(
        cls, linear: Linear, member: dict[str, Tensor], observations: Tensor, actions: Tensor, pasts: Tensor
    ) -> Self:
        """A policy file remembers only its own `pasts`. Before those, the plant is taken to have been at rest."""
        observations, actions, pasts = (rows[:MAX_ROWS] for rows in (observations, actions, pasts))
        present, window = torch.cat([observations, actions], dim=1), int(linear.window)
        steps = torch.cat([present, pasts[:, :-COUNTS]], dim=1).unflatten(1, (-1, present.shape[1]))
        known = pasts[:, -COUNTS, None].long() if pasts.numel() else torch.zeros(len(steps), 1, dtype=torch.long)
        lags = torch.arange(1, window + 1).minimum(known.clamp(0, steps.shape[1] - 1))
        padded, ages = steps.take_along_dim(lags.unsqueeze(2), dim=1).flatten(1), torch.full_like(known, window)
        return cls(member, linear.centred(observations, actions, padded, ages) @ linear.to_inputs)

    def network(self, white_inputs: Tensor) -> Smooth:
        """The member, with a first layer that takes `white_inputs`: another view of the same rows."""
        given = torch.nn.functional.pad(white_inputs[: len(self.inputs)].double(), (0, 1), value=1)
        products = given.T @ given + RIDGE * len(given) * torch.eye(given.shape[1])
        to_inputs = torch.linalg.solve(products, given.T @ self.inputs.double()).float()
        weight = to_inputs @ self.member["layers.0.weight"]
        first = {"layers.0.weight": weight[:, :-1], "layers.0.bias": self.member["layers.0.bias"] + weight[:, -1:]}
        return Smooth.joined([self.member | first], torch.float32).requires_grad_(True)
