"""`novelty`: how far an observation and action lie from the training data."""

import torch
from torch import Tensor, nn

# Added to every direction's variance, as a share of the mean one, so that rarely active units cannot dominate.
RIDGE = 1e-3
# Features are of order 1. Data that hardly varies must not turn rounding errors into distance.
LEAST_VARIANCE = 0.01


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
