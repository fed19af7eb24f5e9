"""A stand-in for the logged controller, to run in the model beside the policies that are judged.

A policy can beat a log without beating its controller: the log also has the hours in which someone took over, and the
model may flatter whatever runs in it. The stand-in shares both of those advantages.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.algorithms.recipes import ALGORITHMS, parse_config
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.rollouts import Lanes
from uwcql.trainer.dynamics.world import World
from uwcql.trainer.optimizers.adam import Adam

WIDTH, MAX_ROWS = 128, 50_000
# It gets this share of the updates of one of the model's members.
STEP_SHARE = 0.5
# What the clone misses of a logged action is the controller's own noise, up to this many times its median size.
# Gaussian noise is within that in all but one step in 20,000.
MOST_NOISE = 6


def fit_stand_in(world: World, card: ModelCard, history: int, steps: int, seed: int) -> Callable[[Lanes], Tensor]:
    """A clone of all the log that sees `history` past steps, and acts with the logged noise."""
    card = ModelCard(
        observation_size=card.observation_size,
        action_size=card.action_size,
        action_low=card.action_low,
        action_high=card.action_high,
        history=history,
    )
    logged, generator = world.logged, torch.Generator().manual_seed(seed)
    config = parse_config({"algo": "bc", "actor_width": WIDTH, "seed": seed})
    agent = Agent(ALGORITHMS[config.recipe], config, card)
    agent.fit_scales(logged.dataset)

    def seen(lanes: Lanes) -> tuple[Tensor, Tensor]:
        return lanes.observations, lanes.seen_past(agent.layout.past_size)

    rows = Draws(logged.sound & logged.has_past(history))(min(MAX_ROWS, 2 * logged.rows), generator)
    fitted = seen(Lanes.at(world, rows, history))
    states, wanted = agent.scales.states(*fitted), agent.scales.normalize_actions(logged.actions[rows]).clamp(-1, 1)
    optimizer, updates = Adam(agent.actor, config.actor_learning_rate), math.ceil(STEP_SHARE * steps)
    with torch.enable_grad():
        for update in range(updates):
            optimizer.learning_rate.fill_(config.actor_learning_rate * (1 - update / updates))
            batch = torch.randint(len(rows), (config.batch_size,), generator=generator)
            optimizer.minimize(agent.cloning_loss(agent.actor(states[batch]), wanted[batch]))
    agent.requires_grad_(False)
    most_noise = MOST_NOISE * (logged.actions[rows] - agent.act(*fitted)).abs().median(0).values

    def act(lanes: Lanes) -> Tensor:
        noise = logged.actions[lanes.rows] - agent.act(*seen(Lanes.at(world, lanes.rows, history)))
        actions = agent.act(*seen(lanes)) + noise * (noise.abs() <= most_noise)
        return actions.clamp(agent.scales.action_low, agent.scales.action_high)

    return act
