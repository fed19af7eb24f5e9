"""Whole critic losses, on critics so plain that the answers can be worked out by hand."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.algorithms.penalty import values_and_gaps
from uwcql.trainer.algorithms.recipes import ALGORITHMS, parse_config


def linear_agent(slopes, **settings):
    """Critic i, and its target, gives Q(s, a) = slopes[i] * (s + a + 2) through one unit. The actor's action is 0."""
    config = parse_config({"actor_width": 8, "critic_width": 8, "layer_norm": False} | settings)
    card = ModelCard(observation_size=1, action_size=1, action_low=[-1], action_high=[1])
    agent = Agent(ALGORITHMS[config.recipe], config, card)
    with torch.no_grad():
        for weight in agent.parameters():
            weight.zero_()
        for critics in (agent.critics, agent.target_critics):
            critics.first.weight[:, :, 0], critics.first.bias[:, 0, 0], critics.second.weight[:, 0, 0] = 1, 2, 1
            critics.output.weight[:, 0, 0] = tensor(slopes)
    return agent


def batch_of(*rows):
    """Each row is an observation, an action, a reward, the next observation and a discount."""
    observations, actions, rewards, following, discounts = tensor(rows, dtype=torch.float32).T
    return Batch(
        observations[:, None], actions[:, None], rewards, following[:, None], discounts, torch.zeros(len(rows))
    )


def seeded():
    return torch.Generator().manual_seed(0)


def test_each_critic_meets_its_own_best_rival_in_the_penalized_rows():
    critics, batch = linear_agent([100.0, -100.0]).critics, batch_of((0, 0.5, 0, 0, 0), (1, -1, 0, 0, 0))
    values, gaps = values_and_gaps(critics, batch, tensor([[[-1.0], [0.0], [1.0]]]), torch.zeros(1, 3), seeded())
    assert values.tolist() == [[250, 200], [-250, -200]]
    assert gaps.tolist() == [[300 - 250], [-100 + 250]]


def test_gaps_have_on_average_the_gradient_of_the_logsumexp():
    rows, critics = 20_000, linear_agent([math.log(3), 0.0]).critics
    samples, log_densities = tensor([[[0.0], [1.0]]]), tensor([[0.5, 0.25]]).log()
    _, gaps = values_and_gaps(
        critics,
        batch_of(*[(0, -1, 0, 0, 0)] * rows),
        samples.expand(rows, 2, 1),
        log_densities.expand(rows, 2),
        seeded(),
    )
    gaps.mean(1).sum().backward()
    # exp(Q) / density favours the action 1 by 6 to 1, or by 2 to 1 where Q is flat. The logged action is -1.
    assert_close(critics.output.weight.grad[:, 0, 0], tensor([6 / 7 + 1, 2 / 3 + 1]), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("weighs", "target_weights", "gap_weights"),
    [(True, [9 / 7, 3 / 7, 9 / 7], [0.2, 1.8]), (False, [1, 1, 1], [1, 1])],
)
def test_the_default_critic_loss(weighs, target_weights, gap_weights):
    settings = {"target_noise": 0, "penalized_share": 0.5, "conservative_weight": 3, "dropout_rate": 0.5}
    agent = linear_agent([1.0, 3.0], uncertainty_weights=weighs, **settings)
    batch = batch_of((0, -1, 1, 0, 0.5), (1, 0, 2, 2, 0.5), (0, 0, 5, 0, 0))
    loss, metrics = agent.algorithm.critic_loss(agent, batch, seeded())

    assert metrics["q_value"].tolist() == [[1, 3, 2], [3, 9, 6]]
    errors = metrics["q_value"] - tensor([1 + 0.5 * 2, 2 + 0.5 * 4, 5])  # the lower twin gives the targets
    # With one unit in each of two layers, Var is 2 Q², and the twins' mean is 10 (s + a + 2)².
    assert metrics["q_variance"].tolist() == [10, 90]
    # The next variances are 40, 160 and 40. Their mean over each is 2, 0.5 and 2, and the 2s are clipped to 1.5.
    bellman = (tensor(target_weights) * errors.square()).mean()
    assert_close(loss, bellman + 3 * (tensor(gap_weights) * metrics["q_gap"]).mean())


@pytest.mark.parametrize("settings", [{"algo": "cql"}, {"uncertainty_weights": False, "penalized_share": 1}])
def test_with_its_weights_off_uwcql_has_the_gradient_of_plain_cql(settings):
    agent = linear_agent([1.0, 2.0], conservative_weight=5, sampled_actions=64, **settings)
    batch = batch_of(*[(0, -1, 2, 0, 0), (3, 0.5, 6, 1, 0)] * 4000)
    agent.algorithm.critic_loss(agent, batch, seeded())[0].backward()

    slopes, inputs = tensor([[1.0], [2.0]], requires_grad=True), tensor([1.0, 5.5])
    # The logsumexp over actions from -1 to 1 is an integral that can be solved.
    penalty = slopes * tensor([2.0, 5.0]) + (2 * slopes.sinh() / slopes).log() - slopes * inputs
    ((slopes * inputs - tensor([2.0, 6.0])).square().mean() + 5 * penalty.mean()).backward()
    assert_close(agent.critics.output.weight.grad[:, 0], slopes.grad, atol=0.05, rtol=0)
