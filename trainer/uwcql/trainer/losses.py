"""UWCQL's losses as pure functions. Equation numbers are those of Wang, Liu and Wu (2024)."""

import math

import torch
from torch import Tensor

PENALTY_WEIGHT_RANGE = (0.1, 10.0)
BELLMAN_WEIGHT_RANGE = (0.1, 1.5)
_TINY = 1e-12


def bellman_target(rewards: Tensor, continues: Tensor, next_values: Tensor, discount: float) -> Tensor:
    """`r + discount * min Q(s', a')`, from next values of shape (twins, rows). `continues` is 0 after a terminal."""
    return torch.addcmul(rewards, continues, next_values.detach().amin(0), value=discount)


def penalty_weights(variance: Tensor) -> Tensor:
    """Equation 13's `Var(s, a)`, relative to the batch: be more conservative where the critic is unsure."""
    variance = variance.detach() + _TINY
    return (variance / variance.mean()).clamp(*PENALTY_WEIGHT_RANGE)


def bellman_weights(next_variance: Tensor) -> Tensor:
    """Equation 13's `1 / Var(s', a')`, clipped and scaled to a mean of 1: trust an unsure target less."""
    variance = next_variance.detach() + _TINY
    weights = (variance.mean() / variance).clamp(*BELLMAN_WEIGHT_RANGE)
    return weights / weights.mean()


def proposal_log_density(samples: Tensor, centres: Tensor, noise: float) -> Tensor:
    """Log density of samples (..., actions) under an even mix of uniform on -1..1 and N(centres, noise^2)."""
    size = samples.shape[-1]
    distance = (samples - centres).square().sum(-1)
    log_gaussian = distance * (-0.5 / noise**2) - size * math.log(noise * math.sqrt(2 * math.pi))
    return torch.logaddexp(log_gaussian, log_gaussian.new_tensor(-size * math.log(2))) - math.log(2)


def softmax_draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """An index along the last axis, drawn from softmax(logits) by the Gumbel trick, given noise on 0..1.

    The gradient of logsumexp is a softmax-weighted mean, so the gradient of the drawn entry alone
    is an unbiased estimate of it, and the other sampled actions need no backward pass.
    """
    return (logits - uniform.log().neg().log()).argmax(-1)


def critic_loss(
    values: Tensor, targets: Tensor, target_weights: Tensor | float, gaps: Tensor, gap_weights: Tensor | float
) -> Tensor:
    """Equation 13, averaged over rows and twins. With constant weights it is plain CQL.

    `values` is Q(s, a_data). `gaps` stands for `logsumexp_a Q(s, a) - Q(s, a_data)`, and may cover fewer rows.
    """
    return (target_weights * (values - targets.detach()).square()).mean() + (gap_weights * gaps).mean()


def actor_loss(values: Tensor, actions: Tensor, data_actions: Tensor, cloning_weight: float) -> Tensor:
    """`-Q / mean|Q| + cloning_weight * MSE`: climb the critic, anchored to the data whatever the size of Q."""
    scale = values.detach().abs().mean() + _TINY
    return cloning_weight * (actions - data_actions).square().mean() - values.mean() / scale
