"""The actor of soft actor-critic (Haarnoja et al., 2018), which CQL, Fisher-BRC and the paper preset share."""

from collections.abc import Callable

from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses
from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.algorithms.batch import Batch


def actor_loss(
    agent: Agent, batch: Batch, generator: Generator, q_function: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Metrics]:
    """`losses.soft_actor_loss` of one drawn action a row, valued by the lowest critic.

    `q_function` takes observations and actions, each (rows, size), and gives each critic's Q, as (critics, rows).
    """
    actions, log_densities = (draws.squeeze(1) for draws in agent.sample_actions(batch.observations, generator))
    values = q_function(batch.observations, actions).amin(0)
    log_temperature = agent.actor.get_parameter("log_temperature")
    loss = losses.soft_actor_loss(values, log_densities, log_temperature, target_entropy=-actions.shape[-1])
    return loss, {"entropy": -log_densities}
