"""Fisher-BRC (Kostrikov, Tompson, Fergus and Nachum, 2021): Q is the behaviour's log density plus a smooth offset."""

from functools import partial

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses, sac
from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.published import PUBLISHED_DEFAULTS
from uwcql.trainer.networks.actors import GaussianActor
from uwcql.trainer.networks.critics import Critics


def behaviour_loss(agent: Agent, batch: Batch, _: Generator) -> tuple[Tensor, Metrics]:
    """The negative log likelihood of the logged actions."""
    return -_log_density(agent, batch.observations, batch.actions).mean(), {}


def critic_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    """The squared Bellman error, plus a penalty on the offset's slope at the policy's actions."""
    config, critics = agent.config, agent.critics
    with torch.no_grad():
        states = torch.cat([batch.observations, batch.next_observations])
        own_actions, next_actions = agent.sample_actions(states, generator)[0].squeeze(1).chunk(2)
        next_values = _q(agent, agent.target_critics, batch.next_observations, next_actions)
        data_density = _log_density(agent, batch.observations, batch.actions)
    targets = losses.bellman_target(batch.rewards + config.reward_bonus, batch.discounts, next_values)
    values = critics(batch.observations, batch.actions) + data_density

    own_actions = own_actions.repeat(critics.members, 1, 1).requires_grad_()  # a copy for each critic's own slope
    offsets = critics(batch.observations.expand(critics.members, -1, -1), own_actions)
    (slopes,) = torch.autograd.grad(offsets.sum(), own_actions, create_graph=True)
    return losses.bellman_loss(values, targets) + config.slope_weight * losses.slope_penalty(slopes), {
        "q_value": values
    }


def actor_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    return sac.actor_loss(agent, batch, generator, partial(_q, agent, agent.critics))


def _q(agent: Agent, offsets: Critics, observations: Tensor, actions: Tensor) -> Tensor:
    values: Tensor = offsets(observations, actions) + _log_density(agent, observations, actions)
    return values


def _log_density(agent: Agent, observations: Tensor, actions: Tensor) -> Tensor:
    assert agent.behaviour
    density: Tensor = agent.behaviour(observations, actions)
    return density


ALGORITHM = Algorithm(
    actor_loss,
    critic_loss,
    behaviour_loss,
    actor=GaussianActor,
    defaults=PUBLISHED_DEFAULTS,
    own_settings=("slope_weight", "reward_bonus", "behaviour_share", "behaviour_learning_rate"),
)
