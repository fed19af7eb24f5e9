"""Behaviour cloning: the floor that the others must beat."""

from torch import Generator, Tensor

from uwcql.trainer import losses
from uwcql.trainer.agent import Agent, Metrics
from uwcql.trainer.replay import Batch


def actor_loss(agent: Agent, batch: Batch, _: Generator) -> tuple[Tensor, Metrics]:
    return losses.cloning_loss(agent.actor(batch.observations), batch.actions), {}
