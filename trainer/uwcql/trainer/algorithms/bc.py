"""Behaviour cloning: the floor that the others must beat."""

from torch import Generator, Tensor

from uwcql.trainer.algorithms.agent import Agent, Algorithm, Metrics
from uwcql.trainer.algorithms.batch import Batch


def actor_loss(agent: Agent, batch: Batch, _: Generator) -> tuple[Tensor, Metrics]:
    return agent.cloning_loss(agent.actor(batch.observations), batch.actions), {}


ALGORITHM = Algorithm(
    actor_loss,
    # Cloning has no published recipe to keep to, so it keeps the default's learning rate and decay.
    defaults={"return_preference": 0.0, "opening_preference": 0.0},
    own_settings=("one_route",),
)
