"""UWCQL as printed: equation 13 with raw weights, from real dropout masks."""

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import cql, losses
from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.penalty import values_and_gaps
from uwcql.trainer.algorithms.published import PUBLISHED_DEFAULTS
from uwcql.trainer.networks.actors import GaussianActor
from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.settings.config import TrainConfig


def critic_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    """CQL's loss, with `β / Var(s', a')` on each Bellman error and `Var(s, a)` in place of its fixed weight."""
    config = agent.config
    with torch.no_grad():
        next_actions = agent.sample_actions(batch.next_observations, generator, target=True)[0].squeeze(1)
        next_values = agent.target_critics(batch.next_observations, next_actions)
        next_variance = _variance(agent.target_critics, batch.next_observations, next_actions, config, generator)
        variance = _variance(agent.critics, batch.observations, batch.actions, config, generator)
    targets = losses.bellman_target(batch.rewards, batch.discounts, next_values)
    values, gaps = values_and_gaps(agent.critics, batch, *cql.proposals(agent, batch, generator), generator)
    target_weights = losses.raw_bellman_weights(next_variance, config.bellman_weight)
    loss = losses.conservative_loss(values, targets, target_weights, gaps, variance)
    return loss, {"q_value": values, "q_gap": gaps, "q_variance": variance}


def _variance(critics: Critics, states: Tensor, actions: Tensor, config: TrainConfig, generator: Generator) -> Tensor:
    """The variance of Q over the ensemble, or else under fresh dropout masks, as (rows,)."""
    if config.ensemble_size:
        variance: Tensor = critics(states, actions).var(0, correction=0)
        return variance
    masks = critics.draw_masks(config.dropout_samples, config.dropout_rate, generator)
    return critics.sampled_variance(states, actions, masks).mean(0)


ALGORITHM = Algorithm(
    cql.actor_loss,
    critic_loss,
    actor=GaussianActor,
    defaults=PUBLISHED_DEFAULTS | {"steps": 1_000_000, "actor_delay": 2, "sampled_actions": 10},
    own_settings=("sampled_actions", "bellman_weight"),
)
