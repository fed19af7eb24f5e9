"""One update of any algorithm, and all the state that it changes."""

import enum
import math

import torch
from torch import Tensor, nn

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.algorithms.recipes import ALGORITHMS
from uwcql.trainer.optimizers.adam import Adam
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.training.replay import Replay


class Parts(enum.Flag):
    """The networks that an update moves."""

    BEHAVIOUR = enum.auto()
    CRITIC = enum.auto()
    ACTOR = enum.auto()
    TARGETS = enum.auto()


class Learner(nn.Module):
    """An agent with its optimisers. Its `state_dict` and a generator's state are enough to resume exactly."""

    def __init__(self, config: TrainConfig, card: ModelCard) -> None:
        super().__init__()
        self.agent = agent = Agent(ALGORITHMS[config.recipe], config, card)
        self.actor_optimizer = Adam(agent.actor, config.actor_learning_rate)
        self._stages = [(Parts.ACTOR, agent.algorithm.actor_loss, self.actor_optimizer)]
        if agent.algorithm.critic_loss:
            self.critic_optimizer = Adam(agent.critics, config.critic_learning_rate)
            self._stages.insert(0, (Parts.CRITIC, agent.algorithm.critic_loss, self.critic_optimizer))
            self._online_weights: list[Tensor] = [*agent.actor.parameters(), *agent.critics.parameters()]
            self._target_weights: list[Tensor] = [*agent.target_actor.parameters(), *agent.target_critics.parameters()]
        if agent.algorithm.behaviour_loss and agent.behaviour:
            self.behaviour_optimizer = Adam(agent.behaviour, config.behaviour_learning_rate)
            self._stages.insert(0, (Parts.BEHAVIOUR, agent.algorithm.behaviour_loss, self.behaviour_optimizer))

    def start_values_at(self, value: float) -> None:
        """Make every Q about `value`, which spares the critics thousands of updates of growing from 0."""
        for critics in (self.agent.critics, self.agent.target_critics):
            nn.init.constant_(critics.output.bias, value)

    def prepare(self, step: int) -> Parts:
        """Set the learning rate of this step, counted from 1, and say which networks it moves.

        `update` knows nothing of the step's number, so a GPU can replay it as a fixed graph.
        """
        config = self.agent.config
        if self.agent.behaviour and step <= config.behaviour_share * config.steps:
            return Parts.BEHAVIOUR
        imagined = config.imagined_steps
        if imagined and step >= imagined.stop:
            return Parts.CRITIC | Parts.TARGETS
        # A critic that nudges nothing can wait until there is a final actor to train it for.
        only_clones = bool(imagined) and not config.nudge_size
        if self.agent.has_critics and step % config.actor_delay and not only_clones:
            return Parts.CRITIC
        if config.actor_decay:
            decay = (1 + math.cos(math.pi * step / (imagined.start if imagined else config.steps + 1))) / 2
            self.actor_optimizer.learning_rate.fill_(config.actor_learning_rate * decay)
        return Parts.ACTOR if only_clones else Parts.CRITIC | Parts.ACTOR | Parts.TARGETS

    def update(self, parts: Parts, replay: Replay, generator: torch.Generator) -> Metrics:
        """One optimiser step for each of `parts`, each on a batch of its own. The metrics stay on the device."""
        metrics: Metrics = {}
        for part, compute_loss, optimizer in self._stages:
            if part in parts:
                batch = replay.for_critic(generator) if part is Parts.CRITIC else replay.for_actor(generator)
                loss, extras = compute_loss(self.agent, batch, generator)
                optimizer.minimize(loss)
                metrics |= {f"{part.name}_loss".lower(): loss, **extras}
        if Parts.TARGETS in parts and self.agent.has_critics:
            with torch.no_grad():
                torch._foreach_lerp_(self._target_weights, self._online_weights, self.agent.config.target_update_rate)
        return {name: values.detach() for name, values in metrics.items()}
