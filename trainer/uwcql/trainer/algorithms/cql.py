"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020), with a fixed penalty weight and SAC's actor."""

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses, sac
from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.penalty import values_and_gaps
from uwcql.trainer.algorithms.published import PUBLISHED_DEFAULTS
from uwcql.trainer.networks.actors import GaussianActor


def critic_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    """The squared Bellman error, plus `conservative_weight` times the penalty on actions outside the data."""
    with torch.no_grad():
        next_actions = agent.sample_actions(batch.next_observations, generator)[0].squeeze(1)
        next_values = agent.target_critics(batch.next_observations, next_actions)
    targets = losses.bellman_target(batch.rewards, batch.discounts, next_values)
    values, gaps = values_and_gaps(agent.critics, batch, *proposals(agent, batch, generator), generator)
    loss = losses.conservative_loss(values, targets, 1.0, gaps, agent.config.conservative_weight)
    return loss, {"q_value": values, "q_gap": gaps}


def actor_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    return sac.actor_loss(agent, batch, generator, agent.critics)


@torch.no_grad()
def proposals(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Tensor]:
    """Actions for the penalty, from uniform, π(s) and π(s') in equal numbers.

    Gives them as (rows, count, action size), and the log density of each under its own source, as (rows, count).
    """
    states = torch.cat([batch.observations, batch.next_observations])
    actions, log_densities = agent.sample_actions(states, generator, agent.config.sampled_actions)
    here, ahead = actions.chunk(2)
    uniform = torch.empty_like(here).uniform_(-1, 1, generator=generator)
    flat = torch.full_like(here[..., 0], losses.uniform_log_density(here.shape[-1]))
    return torch.cat([uniform, here, ahead], dim=1), torch.cat([flat, *log_densities.chunk(2)], dim=1)


ALGORITHM = Algorithm(
    actor_loss,
    critic_loss,
    actor=GaussianActor,
    defaults=PUBLISHED_DEFAULTS | {"actor_learning_rate": 1e-4, "conservative_weight": 5.0, "sampled_actions": 10},
    own_settings=("conservative_weight", "sampled_actions"),
)
