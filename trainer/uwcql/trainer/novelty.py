"""`novelty` and its calibration into `uncertainty`."""

import torch
from torch import Tensor, nn

# Added to every direction's variance, as a share of the mean one, so that rarely active units cannot dominate.
RIDGE = 1e-3
# Features are of order 1. Data that hardly varies must not turn rounding errors into distance.
LEAST_VARIANCE = 0.01
# The quantiles at which the calibration is exact. They crowd towards 1, where it matters.
LEVELS = [level / 20 for level in range(19)] + [0.92, 0.94, 0.96, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 1]
_TINY = 1e-6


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


class Calibration(nn.Module):
    """The share of the healthy scores that lie below a score, interpolated between their quantiles."""

    starts: Tensor
    widths: Tensor
    shares: Tensor

    def __init__(self, healthy_scores: Tensor) -> None:
        super().__init__()
        levels = torch.tensor(LEVELS)
        quantiles = healthy_scores.quantile(levels)
        self.register_buffer("starts", quantiles[:-1].clone())
        self.register_buffer("widths", quantiles.diff().clamp(min=_TINY))
        self.register_buffer("shares", levels.diff())

    def forward(self, scores: Tensor) -> Tensor:
        passed = ((scores.unsqueeze(-1) - self.starts) / self.widths).clamp(0, 1)
        # Counting down from 1 makes a score above all healthy ones exactly 1.
        return (1 - ((1 - passed) * self.shares).sum(-1)).clamp(min=0)
