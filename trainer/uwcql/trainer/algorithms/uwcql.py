"""The default recipe's losses on logged steps: a conservative critic weighted by its own variance, and cloning.

`uwcql.trainer.improving` has its imagined steps.
"""

import math

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses
from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.penalty import values_and_gaps
from uwcql.trainer.algorithms.td3bc import smoothed
from uwcql.trainer.networks.actors import SteppingActor
from uwcql.trainer.settings.config import TrainConfig


def critic_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    """CQL's loss, with each row's two terms weighted by the target critics' variance."""
    config = agent.config
    rows = len(batch.actions)
    # The penalty is the costly term, so it is estimated on the first rows alone, which are as random as any.
    penalized = math.ceil(config.penalized_share * rows)

    # Each target network makes one pass, over s' and the penalized s together.
    states = torch.cat([batch.next_observations, batch.observations[:penalized]])
    next_actions, own_actions = agent.target_actions(states).split([rows, penalized])
    actions = torch.cat([smoothed(next_actions, config, generator), batch.actions[:penalized]])
    target_values, variance = _with_variance(agent, states, actions)
    targets = losses.bellman_target(batch.rewards, batch.discounts, target_values[:, :rows])

    next_variance, data_variance = variance.split([rows, penalized])
    target_weights: Tensor | float = 1.0
    gap_weights: Tensor | float = config.conservative_weight
    if config.uncertainty_weights:
        target_weights = losses.bellman_weights(next_variance)
        gap_weights = config.conservative_weight * losses.penalty_weights(data_variance)

    values, gaps = values_and_gaps(agent.critics, batch, *_proposals(own_actions, config, generator), generator)
    loss = losses.conservative_loss(values, targets, target_weights, gaps, gap_weights)
    return loss, {"q_value": values, "q_gap": gaps, "q_variance": data_variance}


def actor_loss(agent: Agent, batch: Batch, _: Generator) -> tuple[Tensor, Metrics]:
    """Clone the logged actions, each moved towards a higher Q if there is a `nudge_size`."""
    config = agent.config
    actions = agent.actor(batch.observations)
    if not config.nudge_size:
        return agent.cloning_loss(actions, batch.actions), {}
    probes = actions.detach().requires_grad_()
    values = agent.critics(batch.observations, probes).amin(0)
    (slopes,) = torch.autograd.grad(values.sum(), probes)
    nudges = losses.nudges(values.detach(), slopes, config.nudge_size, config.nudge_urgency, config.nudge_limit)
    # An episode's first steps are nudged least: the data shows only a narrow path there, and no way back onto it.
    nudges *= (1 - batch.openings).square().unsqueeze(1)
    if isinstance(agent.actor, SteppingActor):
        nudges *= losses.nudge_room(actions.detach() - batch.actions, agent.actor.usual_moves)
    return agent.cloning_loss(actions, batch.actions + nudges), {}


def _with_variance(agent: Agent, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The target critics' Q, as (critics, rows), and its variance over the ensemble or under dropout, as (rows,)."""
    if agent.config.ensemble_size:
        values = agent.target_critics(states, actions)
        return values, values.var(0, correction=0)
    values, variance = agent.target_critics.with_variance(states, actions, agent.config.dropout_rate)
    return values, variance.mean(0)


def _proposals(own_actions: Tensor, config: TrainConfig, generator: Generator) -> tuple[Tensor, Tensor]:
    """Actions for the penalty, from uniform and from near `own_actions` (rows, action size) in equal numbers.

    Gives them as (rows, count, action size), and their log densities under that mixture, as (rows, count).
    """
    rows, size = own_actions.shape
    centres = own_actions.unsqueeze(1)
    uniform = centres.new_empty(rows, config.sampled_actions, size).uniform_(-1, 1, generator=generator)
    nearby = torch.empty_like(uniform).normal_(0, config.sample_noise, generator=generator).add_(centres)
    samples = torch.cat([uniform, nearby.clamp_(-1, 1)], dim=1)
    return samples, losses.proposal_log_density(samples, centres, config.sample_noise)


ALGORITHM = Algorithm(
    actor_loss,
    critic_loss,
    own_settings=(
        "target_noise",
        "target_noise_clip",
        "conservative_weight",
        "penalized_share",
        "sampled_actions",
        "sample_noise",
        "uncertainty_weights",
        "imagined_share",
        "tie_weight",
        "doubt_weight",
        "fence_weight",
        "one_route",
        "nudge_size",
        "nudge_urgency",
        "nudge_limit",
    ),
)
