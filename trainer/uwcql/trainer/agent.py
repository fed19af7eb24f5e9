"""The networks of a run, which every algorithm's losses work on."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uwcql.evaluator.rollout import roll_out
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.protos.tensors import Floats
from uwcql.trainer.actors import Actor, BehaviourModel, GaussianActor
from uwcql.trainer.config import TrainConfig
from uwcql.trainer.critics import Critics
from uwcql.trainer.replay import Batch
from uwcql.trainer.scales import Scales

TWINS = 2

Metrics = dict[str, Tensor]
# Gives the loss to minimise, and what else is worth logging.
Loss = Callable[["Agent", Batch, torch.Generator], tuple[Tensor, Metrics]]


class Algorithm(NamedTuple):
    """One loss for each network that it trains."""

    actor_loss: Loss
    critic_loss: Loss | None = None
    behaviour_loss: Loss | None = None
    actor: type[Actor] = Actor


class Agent(nn.Module):
    """An algorithm with no critic loss still has critics: their first layer, as drawn, is where novelty is measured."""

    def __init__(self, algorithm: Algorithm, config: TrainConfig, card: ModelCard) -> None:
        super().__init__()
        self.algorithm, self.config = algorithm, config
        generator = torch.Generator().manual_seed(config.seed)
        sizes = card.observation_size, card.action_size
        self.scales = Scales(card.observation_size, card.action_low[:], card.action_high[:])
        self.actor = algorithm.actor(*sizes, config.actor_width, generator)
        members = config.ensemble_size or TWINS
        self.critics = Critics(members, sum(sizes), config.critic_width, config.layer_norm, generator)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.behaviour = BehaviourModel(*sizes, config.actor_width, generator) if algorithm.behaviour_loss else None

    @torch.no_grad()
    def choose(self, observations: Floats, _lanes: Sequence[int] = ()) -> Floats:
        """The policy's actions, in the environment's units."""
        states = self.scales.normalize_observations(torch.from_numpy(observations).to(self.scales.action_low))
        return self.scales.restore_actions(self.actor(states)).cpu().numpy()

    def returns(self, environment: Environment, seeds: Sequence[int]) -> list[float]:
        """What the policy earns in one episode for each seed."""
        return [episode.total_reward for episode in roll_out(environment, seeds, self.choose)]

    def sample_actions(
        self, observations: Tensor, generator: torch.Generator, count: int = 1, target: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`GaussianActor.sample`, for the algorithms that have such an actor."""
        actor = self.target_actor if target else self.actor
        assert isinstance(actor, GaussianActor)
        return actor.sample(observations, count, generator)
