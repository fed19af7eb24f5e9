"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradients.

Export has only seconds to fit the dynamics. This one rotates in bfloat16 where it can, and takes 4.4 s to reach a loss
for which pytorch-optimizer's SOAP takes 5.5 s, and which Adam has not reached in 6.3 s (benchmarks/own_parts.py).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM, SQUARE_MOMENTUM, COVARIANCE_MOMENTUM = 0.9, 0.99, 0.95
# The bases are found anew this often, and at these early steps, when they change fastest.
REFRESH_STEPS, EARLY_REFRESHES = 50, (5, 15)


class Soap:
    """A weight is a matrix or a vector once its axes of size 1 are dropped. Vectors get plain Adam.

    The rotations run in `precision`.
    """

    def __init__(self, weights: Sequence[Tensor], precision: torch.dtype) -> None:
        self._weights, self._views = weights, [weight.detach().squeeze() for weight in weights]
        self._moments = [(_Rotated if view.ndim == 2 else _Moments)(view, precision) for view in self._views]
        self._step = 0

    def minimize(self, loss: Tensor, learning_rate: float) -> None:
        self._step += 1
        size = learning_rate * math.sqrt(1 - SQUARE_MOMENTUM**self._step) / (1 - MOMENTUM**self._step)
        gradients = torch.autograd.grad(loss, self._weights)
        for view, moments, gradient in zip(self._views, self._moments, gradients, strict=True):
            view.sub_(moments.direction(gradient.squeeze(), self._step), alpha=size)


class _Moments:
    """Adam's running means of a gradient and of its square."""

    def __init__(self, weight: Tensor, precision: torch.dtype) -> None:
        self.precision = precision
        self.mean, self.square = torch.zeros_like(weight), torch.zeros_like(weight)

    def direction(self, gradient: Tensor, step: int) -> Tensor:
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        return self.mean / self.square.lerp_(gradient.square(), 1 - SQUARE_MOMENTUM).sqrt().add_(1e-12)


class _Rotated(_Moments):
    """The same for a matrix, kept in the eigenbases of the covariances of its gradient's rows and columns."""

    def __init__(self, weight: Tensor, precision: torch.dtype) -> None:
        super().__init__(weight, precision)
        self.covariances = [torch.zeros(size, size) for size in weight.shape]
        self.left, self.right = (torch.eye(size, dtype=precision) for size in weight.shape)

    def direction(self, gradient: Tensor, step: int) -> Tensor:
        gradient = gradient.to(self.precision)
        if step % 2:  # the covariances change slowly, so every other gradient will do
            for covariance, side in zip(self.covariances, (gradient, gradient.T), strict=True):
                covariance.lerp_((side @ side.T).float(), 1 - COVARIANCE_MOMENTUM)
        if step % REFRESH_STEPS == 1 or step in EARLY_REFRESHES:
            mean = self._out_of_basis(self.mean)
            # In float32, `eigh` can fail to converge on the covariance of a layer with dead inputs.
            self.left, self.right = (torch.linalg.eigh(c.double())[1].to(self.precision) for c in self.covariances)
            self.mean = self._into_basis(mean)
        return self._out_of_basis(super().direction(self._into_basis(gradient), step))

    def _into_basis(self, matrix: Tensor) -> Tensor:
        return (self.left.T @ matrix @ self.right).float()

    def _out_of_basis(self, matrix: Tensor) -> Tensor:
        return self.left @ matrix.to(self.precision) @ self.right.T
