"""The terms of every loss, as pure functions. Equation numbers are those of Wang, Liu and Wu (2024)."""

import math

import torch
from torch import Tensor

PENALTY_WEIGHT_RANGE = (0.1, 10.0)
BELLMAN_WEIGHT_RANGE = (0.1, 1.5)
_TINY = 1e-12


def bellman_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """`r + discount * min Q(s', a')`, as (rows,). No gradient flows into `next_values`.

    Args:
        rewards: (rows,).
        discounts: (rows,), what the next value counts for. It is 0 after a terminal.
        next_values: (critics, rows), each target critic's Q(s', a').
    """
    return torch.addcmul(rewards, discounts, next_values.detach().amin(0))


def bellman_loss(values: Tensor, targets: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """The weighted squared error of Q, averaged over critics and rows. No gradient flows into `targets`.

    Args:
        values: (critics, rows), Q(s, a) of the logged actions.
        targets: (rows,), from `bellman_target`.
        weights: (rows,), or one number for all.
    """
    return (weights * (values - targets.detach()).square()).mean()


def conservative_loss(
    values: Tensor, targets: Tensor, target_weights: Tensor | float, gaps: Tensor, gap_weights: Tensor | float
) -> Tensor:
    """Equation 13, averaged over critics and rows. With constant weights it is plain CQL.

    Args:
        values: (critics, rows), Q(s, a) of the logged actions.
        targets: (rows,), from `bellman_target`.
        target_weights: (rows,) or one number, what each squared Bellman error counts for.
        gaps: (critics, penalized rows), which stand for `logsumexp_b Q(s, b) - Q(s, a)`. See `values_and_gaps`.
        gap_weights: (penalized rows,) or one number, what each gap counts for.
    """
    return bellman_loss(values, targets, target_weights) + (gap_weights * gaps).mean()


def raw_bellman_weights(next_variance: Tensor, beta: float) -> Tensor:
    """Equation 13's `β / Var(s', a')`, as (rows,), with no gradient.

    Args:
        next_variance: (rows,), the variance of the target critics' Q(s', a').
        beta: the weight of a row whose variance is 1.
    """
    return beta / (next_variance.detach() + _TINY)


def penalty_weights(variance: Tensor) -> Tensor:
    """Equation 13's `Var(s, a)`, relative to the batch's mean and clipped, as (rows,), with no gradient.

    The critic is then more conservative where it is unsure.

    Args:
        variance: (rows,), the variance of Q(s, a) of the logged actions.
    """
    variance = variance.detach() + _TINY
    return (variance / variance.mean()).clamp(*PENALTY_WEIGHT_RANGE)


def bellman_weights(next_variance: Tensor) -> Tensor:
    """Equation 13's `1 / Var(s', a')`, clipped and scaled to a mean of 1, as (rows,), with no gradient.

    The critic then trusts an unsure target less.

    Args:
        next_variance: (rows,), the variance of the target critics' Q(s', a').
    """
    variance = next_variance.detach() + _TINY
    weights = (variance.mean() / variance).clamp(*BELLMAN_WEIGHT_RANGE)
    return weights / weights.mean()


def uniform_log_density(action_size: int) -> float:
    return -action_size * math.log(2)


def proposal_log_density(samples: Tensor, centres: Tensor, noise: float) -> Tensor:
    """The log density of `samples` under an even mix of a uniform on -1..1 and a Gaussian, as (rows, count).

    Args:
        samples: (rows, count, action size).
        centres: (rows, 1, action size), the Gaussian's mean.
        noise: its standard deviation.
    """
    size = samples.shape[-1]
    distance = (samples - centres).square().sum(-1)
    log_gaussian = distance * (-0.5 / noise**2) - size * math.log(noise * math.sqrt(2 * math.pi))
    return torch.logaddexp(log_gaussian, log_gaussian.new_full((), uniform_log_density(size))) - math.log(2)


def softmax_draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """An index along the last axis, drawn from softmax(logits) by the Gumbel trick, as (...).

    The gradient of logsumexp is a softmax-weighted mean, so the gradient of the drawn entry alone
    is an unbiased estimate of it, and the other sampled actions need no backward pass.

    Args:
        logits: (..., count).
        uniform: (..., count), independent noise on 0..1.
    """
    return (logits - uniform.log().neg().log()).argmax(-1)


def cloning_loss(actions: Tensor, wanted_actions: Tensor) -> Tensor:
    """The mean squared difference. No gradient flows into `wanted_actions`.

    Args:
        actions: (rows, action size), the policy's.
        wanted_actions: (rows, action size), what it should copy.
    """
    return (actions - wanted_actions.detach()).square().mean()


def robust_cloning_loss(actions: Tensor, wanted_actions: Tensor, tolerances: Tensor) -> Tensor:
    """Huber's loss: the mean of d² for differences d within the tolerance t, and of 2t|d| - t² beyond it.

    No gradient flows into `wanted_actions`.

    Args:
        actions: (rows, action size), the policy's.
        wanted_actions: (rows, action size), what it should copy.
        tolerances: (action size,).
    """
    sizes = (actions - wanted_actions.detach()).abs()
    within = sizes.minimum(tolerances)
    return (within * (2 * sizes - within)).mean()


def anchored_actor_loss(values: Tensor, actions: Tensor, data_actions: Tensor, cloning_weight: float) -> Tensor:
    """TD3+BC's `-Q / mean|Q| + cloning_weight * MSE`. No gradient flows through `mean|Q|`.

    Args:
        values: (rows,), Q of `actions`.
        actions: (rows, action size), the policy's.
        data_actions: (rows, action size), the logged ones.
        cloning_weight: how hard the policy is held to those. It is 1 / alpha in its authors' terms.
    """
    scale = values.detach().abs().mean() + _TINY
    return cloning_weight * cloning_loss(actions, data_actions) - values.mean() / scale


def nudges(values: Tensor, slopes: Tensor, size: float, urgency: float, limit: float) -> Tensor:
    """How far to move each logged action towards a higher Q before it is cloned, as (rows, action size).

    It is `size * slope / mean|Q|`, times `1 + urgency * (how far Q lies below the median) / mean|Q|`.

    Args:
        values: (rows,), Q of the policy's actions.
        slopes: (rows, action size), dQ/da there.
        size: the length of a nudge, for a slope as large as mean|Q|.
        urgency: how much longer it is in a row of low value, such as one that leads to a fall.
        limit: the largest root mean square of a row's nudge. A longer one is shortened.
    """
    scale = values.abs().mean() + _TINY
    shortfalls = (values.median() - values).clamp(min=0) / scale
    steps = slopes * ((1 + urgency * shortfalls) * (size / scale)).unsqueeze(-1)
    lengths = steps.square().mean(-1, keepdim=True).sqrt()
    return steps / (lengths / limit).clamp(min=1)


def nudge_room(misses: Tensor, usual_moves: Tensor) -> Tensor:
    """What to multiply nudges by if each action builds on the last, so that they pile up. It is (action size,).

    It is `median|miss|² / usual move`, and at most the usual move or 1. So it vanishes where the past explains the
    logged actions, as under a PI controller. Such a log cannot show what another action would have done.

    Args:
        misses: (rows, action size), the policy's actions less the logged ones.
        usual_moves: (action size,), the root mean square of the logged changes from step to step.
    """
    return (misses.abs().median(0).values.square() / usual_moves).minimum(usual_moves).clamp(max=1)


def soft_actor_loss(values: Tensor, log_densities: Tensor, log_temperature: Tensor, target_entropy: float) -> Tensor:
    """SAC's actor loss `T * log π - Q`, plus the loss that tunes the temperature T until the entropy meets its target.

    One optimiser takes both: T is a constant in the first, and the policy is a constant in the second.

    Args:
        values: (rows,), Q of actions drawn from the policy.
        log_densities: (rows,), log π of those actions.
        log_temperature: a scalar, log T.
        target_entropy: the mean of `-log π` that T is tuned for.
    """
    temperature_loss = -log_temperature * (log_densities.detach().mean() + target_entropy)
    return (log_temperature.detach().exp() * log_densities - values).mean() + temperature_loss


def slope_penalty(slopes: Tensor) -> Tensor:
    """Fisher-BRC's `|dO/da|^2`, averaged over critics and rows. O is the critic's offset from the behaviour's density.

    Args:
        slopes: (critics, rows, action size), dO/da at the policy's actions.
    """
    return slopes.square().sum(-1).mean()
