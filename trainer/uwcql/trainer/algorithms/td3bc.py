"""TD3+BC (Fujimoto and Gu, 2021)."""

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses
from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.published import PUBLISHED_DEFAULTS
from uwcql.trainer.settings.config import TrainConfig


def critic_loss(agent: Agent, batch: Batch, generator: Generator) -> tuple[Tensor, Metrics]:
    """TD3's squared Bellman error."""
    next_actions = smoothed(agent.target_actions(batch.next_observations), agent.config, generator)
    next_values = agent.target_critics(batch.next_observations, next_actions)
    values = agent.critics(batch.observations, batch.actions)
    loss = losses.bellman_loss(values, losses.bellman_target(batch.rewards, batch.discounts, next_values))
    return loss, {"q_value": values}


def actor_loss(agent: Agent, batch: Batch, _: Generator) -> tuple[Tensor, Metrics]:
    """Climb the first critic, while staying near the logged actions."""
    actions = agent.actor(batch.observations)
    first_values = agent.critics(batch.observations, actions)[0]
    return losses.anchored_actor_loss(first_values, actions, batch.actions, agent.config.cloning_weight), {}


def smoothed(actions: Tensor, config: TrainConfig, generator: Generator) -> Tensor:
    """`actions` plus TD3's clipped noise, so that a target cannot lean on a narrow peak of the critic."""
    noise = torch.empty_like(actions).normal_(0, config.target_noise, generator=generator)
    return noise.clamp_(-config.target_noise_clip, config.target_noise_clip).add_(actions).clamp_(-1, 1)


ALGORITHM = Algorithm(
    actor_loss,
    critic_loss,
    defaults=PUBLISHED_DEFAULTS | {"actor_delay": 2},
    own_settings=("target_noise", "target_noise_clip", "cloning_weight"),
)
