"""The terms of every loss, as pure functions. Equation numbers are those of Wang, Liu and Wu (2024)."""

import math

import torch
from torch import Tensor

PENALTY_WEIGHT_RANGE = (0.1, 10.0)
BELLMAN_WEIGHT_RANGE = (0.1, 1.5)
_TINY = 1e-12


def bellman_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """`r + discount * min Q(s', a')`, from next values of shape (critics, rows)."""
    return torch.addcmul(rewards, discounts, next_values.detach().amin(0))


def bellman_loss(values: Tensor, targets: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    return (weights * (values - targets.detach()).square()).mean()


def conservative_loss(
    values: Tensor, targets: Tensor, target_weights: Tensor | float, gaps: Tensor, gap_weights: Tensor | float
) -> Tensor:
    """Equation 13, averaged over rows and critics. With constant weights it is plain CQL.

    `values` is Q(s, a_data). `gaps` stands for `logsumexp_a Q(s, a) - Q(s, a_data)`, and may cover fewer rows.
    """
    return bellman_loss(values, targets, target_weights) + (gap_weights * gaps).mean()


def raw_bellman_weights(next_variance: Tensor, beta: float) -> Tensor:
    """Equation 13's `β / Var(s', a')`."""
    return beta / (next_variance.detach() + _TINY)


def penalty_weights(variance: Tensor) -> Tensor:
    """Equation 13's `Var(s, a)`, relative to the batch: be more conservative where the critic is unsure."""
    variance = variance.detach() + _TINY
    return (variance / variance.mean()).clamp(*PENALTY_WEIGHT_RANGE)


def bellman_weights(next_variance: Tensor) -> Tensor:
    """Equation 13's `1 / Var(s', a')`, clipped and scaled to a mean of 1: trust an unsure target less."""
    variance = next_variance.detach() + _TINY
    weights = (variance.mean() / variance).clamp(*BELLMAN_WEIGHT_RANGE)
    return weights / weights.mean()


def uniform_log_density(action_size: int) -> float:
    return -action_size * math.log(2)


def proposal_log_density(samples: Tensor, centres: Tensor, noise: float) -> Tensor:
    """Log density of samples (..., actions) under an even mix of uniform on -1..1 and N(centres, noise^2)."""
    size = samples.shape[-1]
    distance = (samples - centres).square().sum(-1)
    log_gaussian = distance * (-0.5 / noise**2) - size * math.log(noise * math.sqrt(2 * math.pi))
    return torch.logaddexp(log_gaussian, log_gaussian.new_full((), uniform_log_density(size))) - math.log(2)


def softmax_draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """An index along the last axis, drawn from softmax(logits) by the Gumbel trick, given noise on 0..1.

    The gradient of logsumexp is a softmax-weighted mean, so the gradient of the drawn entry alone
    is an unbiased estimate of it, and the other sampled actions need no backward pass.
    """
    return (logits - uniform.log().neg().log()).argmax(-1)


def cloning_loss(actions: Tensor, wanted_actions: Tensor) -> Tensor:
    return (actions - wanted_actions.detach()).square().mean()


def anchored_actor_loss(values: Tensor, actions: Tensor, data_actions: Tensor, cloning_weight: float) -> Tensor:
    """TD3+BC's `-Q / mean|Q| + cloning_weight * MSE`."""
    scale = values.detach().abs().mean() + _TINY
    return cloning_weight * cloning_loss(actions, data_actions) - values.mean() / scale


def nudges(values: Tensor, slopes: Tensor, size: float, urgency: float, limit: float) -> Tensor:
    """How far to move each logged action up the critic, from Q (rows,) and dQ/da (rows, actions).

    It is `size * slope / mean|Q|`, times `1 + urgency * (how far Q lies below the median) / mean|Q|`,
    and then shortened to a root mean square of `limit` at most.
    """
    scale = values.abs().mean() + _TINY
    shortfalls = (values.median() - values).clamp(min=0) / scale
    steps = slopes * ((1 + urgency * shortfalls) * (size / scale)).unsqueeze(-1)
    lengths = steps.square().mean(-1, keepdim=True).sqrt()
    return steps / (lengths / limit).clamp(min=1)


def soft_actor_loss(values: Tensor, log_densities: Tensor, log_temperature: Tensor, target_entropy: float) -> Tensor:
    """SAC's `T * log π - Q`, plus the term that tunes T until the entropy meets its target. Each moves only its own."""
    temperature_loss = -log_temperature * (log_densities.detach().mean() + target_entropy)
    return (log_temperature.detach().exp() * log_densities - values).mean() + temperature_loss


def slope_penalty(slopes: Tensor) -> Tensor:
    """Fisher-BRC's mean `|dO/da|^2`, from slopes (critics, rows, actions)."""
    return slopes.square().sum(-1).mean()
