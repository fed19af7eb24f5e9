"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradients.

A run has only seconds to fit the dynamics. This one rotates in bfloat16 where it can, and takes 4.4 s to reach a loss
for which pytorch-optimizer's SOAP takes 5.5 s, and which Adam has not reached in 6.3 s (benchmarks/own_parts.py).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MOMENTUM, SQUARE_MOMENTUM, COVARIANCE_MOMENTUM = 0.9, 0.99, 0.95
# The bases are found anew this often, and at these early steps, when they change fastest.
REFRESH_STEPS, EARLY_REFRESHES = 50, (5, 15)


class Soap(nn.Module):
    """A weight is a matrix or a vector once its axes of size 1 are dropped. Vectors get plain Adam.

    The rotations run in `precision`. All its state is in buffers, so `state_dict` is enough to resume exactly.
    """

    steps: Tensor

    def __init__(self, weights: Sequence[Tensor], precision: torch.dtype) -> None:
        super().__init__()
        self._weights, self._views = weights, [weight.detach().squeeze() for weight in weights]
        self.moments = nn.ModuleList((_Rotated if v.ndim == 2 else _Moments)(v, precision) for v in self._views)
        self.register_buffer("steps", torch.tensor(0))

    def minimize(self, loss: Tensor, learning_rate: float) -> None:
        step = int(self.steps.add_(1))
        size = learning_rate * math.sqrt(1 - SQUARE_MOMENTUM**step) / (1 - MOMENTUM**step)
        gradients = torch.autograd.grad(loss, self._weights)
        for view, moments, gradient in zip(self._views, self.moments, gradients, strict=True):
            view.sub_(moments(gradient.squeeze(), step), alpha=size)


class _Moments(nn.Module):
    """Adam's running means of a gradient and of its square. Called with a gradient, it gives the direction to move."""

    mean: Tensor
    square: Tensor

    def __init__(self, weight: Tensor, precision: torch.dtype) -> None:
        super().__init__()
        self.precision = precision
        self.register_buffer("mean", torch.zeros_like(weight))
        self.register_buffer("square", torch.zeros_like(weight))

    def forward(self, gradient: Tensor, step: int) -> Tensor:
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        return self.mean / self.square.lerp_(gradient.square(), 1 - SQUARE_MOMENTUM).sqrt().add_(1e-12)


class _Rotated(_Moments):
    """The same for a matrix, kept in the eigenbases of the covariances of its gradient's rows and columns."""

    left: Tensor
    right: Tensor
    left_covariance: Tensor
    right_covariance: Tensor

    def __init__(self, weight: Tensor, precision: torch.dtype) -> None:
        super().__init__(weight, precision)
        for side, size in zip(("left", "right"), weight.shape, strict=True):
            self.register_buffer(side, torch.eye(size, dtype=precision))
            self.register_buffer(f"{side}_covariance", torch.zeros(size, size))

    def forward(self, gradient: Tensor, step: int) -> Tensor:
        gradient, covariances = gradient.to(self.precision), (self.left_covariance, self.right_covariance)
        if step % 2:  # the covariances change slowly, so every other gradient will do
            for covariance, side in zip(covariances, (gradient, gradient.T), strict=True):
                covariance.lerp_((side @ side.T).float(), 1 - COVARIANCE_MOMENTUM)
        if step % REFRESH_STEPS == 1 or step in EARLY_REFRESHES:
            mean = self._out_of_basis(self.mean)
            for basis, covariance in zip((self.left, self.right), covariances, strict=True):
                # In float32, `eigh` can fail to converge on the covariance of a layer with dead inputs.
                basis.copy_(torch.linalg.eigh(covariance.double())[1])
            self.mean.copy_(self._into_basis(mean))
        return self._out_of_basis(super().forward(self._into_basis(gradient), step))

    def _into_basis(self, matrix: Tensor) -> Tensor:
        return (self.left.T @ matrix @ self.right).float()

    def _out_of_basis(self, matrix: Tensor) -> Tensor:
        return self.left @ matrix.to(self.precision) @ self.right.T
