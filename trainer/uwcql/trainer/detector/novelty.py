"""`novelty`: how far an observation and action lie from the training data."""

import torch
from torch import Tensor, nn

from uwcql.trainer.networks.layers import Dense
from uwcql.trainer.networks.scales import Scales

# Added to every direction's variance, as a share of the mean one, so that rarely active units cannot dominate.
RIDGE = 1e-3
# Features are of order 1. Data that hardly varies must not turn rounding errors into distance.
LEAST_VARIANCE = 0.01
FITTED_ROWS = 40_000


class Novelty(nn.Module):
    """The distance from the fitted `observations` and `actions`, in the outputs of one layer. Any layer will do."""

    def __init__(self, scales: Scales, layer: Dense, observations: Tensor, actions: Tensor, pasts: Tensor) -> None:
        super().__init__()
        self.scales, self.layer = scales, layer
        actions = scales.normalize_actions(actions[:FITTED_ROWS]).clamp(-1, 1)
        self.distance = FeatureDistance(
            self._features(scales.states(observations[:FITTED_ROWS], pasts[:FITTED_ROWS]), actions)
        )

    def forward(self, observations: Tensor, actions: Tensor, pasts: Tensor | None = None) -> Tensor:
        """From (rows, size) each, in the environment's units, to (rows,)."""
        states = self.scales.states(observations, pasts)
        distance: Tensor = self.distance(self._features(states, self.scales.normalize_actions(actions)))
        return distance

    def _features(self, states: Tensor, normalized_actions: Tensor) -> Tensor:
        # The products are centred as by LayerNorm, but not divided, which would cap how far away an input can look.
        inputs = torch.cat([states, normalized_actions], dim=1)
        products: Tensor = self.layer(inputs)
        return (products - products.mean(-1, keepdim=True)).relu()


class FeatureDistance(nn.Module):
    """The Mahalanobis distance from the features it was fitted on, scaled to a root mean square of 1 on them."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        variances, directions = torch.linalg.eigh(features.double().T.cov(correction=0))
        padded = variances + RIDGE * variances.mean().clamp(min=LEAST_VARIANCE)
        mean_square = (variances / padded).sum().clamp(min=1)
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("whitening", (directions / (padded * mean_square).sqrt()).float().contiguous())

    def forward(self, features: Tensor) -> Tensor:
        distance: Tensor = torch.linalg.vector_norm((features - self.mean) @ self.whitening, dim=-1)
        return distance
