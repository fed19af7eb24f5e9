import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from uwcql.trainer.algorithms import losses


def test_target_takes_the_lower_twin_and_stops_at_terminals():
    next_values = tensor([[10.0, 4.0, 9.0], [8.0, 6.0, 9.0]], requires_grad=True)
    targets = losses.bellman_target(tensor([1.0, 2.0, 3.0]), tensor([0.5, 0.5, 0.0]), next_values)
    assert_close(targets, tensor([5.0, 4.0, 3.0]))
    assert not targets.requires_grad


def test_penalty_weights_are_relative_clipped_and_detached():
    weights = losses.penalty_weights(tensor([0.0, 1.0, 3.0, 4.0], requires_grad=True))
    assert_close(weights, tensor([0.1, 0.5, 1.5, 2.0]))
    assert not weights.requires_grad
    assert losses.penalty_weights(tensor([1.0] + [0.0] * 19))[0] == 10


def test_bellman_weights_are_inverse_clipped_and_detached():
    # The mean is 4, so 4 / Var is 4, 1 and 4/7; clipping makes the first 1.5.
    weights = losses.bellman_weights(tensor([1.0, 4.0, 7.0], requires_grad=True))
    assert_close(weights, tensor([21.0, 14.0, 8.0]) * 3 / 43)
    assert not weights.requires_grad


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=20), st.floats(1e-3, 1e3))
def test_weights_do_not_depend_on_the_size_of_the_variance(variances, factor):
    for weigh in (losses.penalty_weights, losses.bellman_weights):
        assert_close(weigh(tensor(variances) * factor), weigh(tensor(variances)), rtol=1e-4, atol=0)


def test_no_variance_gives_even_weights():
    assert_close(losses.penalty_weights(torch.zeros(3)), torch.ones(3))
    assert_close(losses.bellman_weights(torch.zeros(3)), torch.ones(3))


def test_proposal_density_is_half_uniform_and_half_gaussian():
    samples = tensor([[0.0, 0.0], [0.5, 0.0]])
    peak = 1 / (2 * math.pi * 0.25)
    expected = tensor([peak + 0.25, peak * math.exp(-0.5) + 0.25]) / 2
    assert_close(losses.proposal_log_density(samples, torch.zeros(2), noise=0.5).exp(), expected)


def test_draws_follow_the_gradient_of_logsumexp():
    logits = tensor([1.0, 2.0, 5.0]).log()
    noise = torch.rand(100_000, 3, generator=torch.Generator().manual_seed(0))
    shares = losses.softmax_draw(logits + 300, noise).bincount() / len(noise)
    assert_close(shares, tensor([1 / 8, 2 / 8, 5 / 8]), atol=0.005, rtol=0)


def test_critic_loss_and_its_gradients():
    values = tensor([[1.0, 2.0], [3.0, 6.0]], requires_grad=True)
    targets = tensor([2.0, 4.0], requires_grad=True)
    gaps = tensor([[1.0], [-3.0]], requires_grad=True)
    loss = losses.conservative_loss(values, targets, tensor([1.5, 0.5]), gaps, tensor([0.2]))
    assert loss.item() == pytest.approx((1.5 + 2 + 1.5 + 2) / 4 + 0.2 * (1 - 3) / 2)
    loss.backward()
    assert_close(values.grad, tensor([[-0.75, -0.5], [0.75, 0.5]]))
    assert_close(gaps.grad, tensor([[0.1], [0.1]]))
    assert targets.grad is None


def test_one_number_weighs_every_row_alike():
    loss = losses.conservative_loss(tensor([[1.0, 2.0]]), tensor([2.0, 4.0]), 1.0, tensor([[1.0, 3.0]]), 5.0)
    assert loss.item() == pytest.approx((1 + 4) / 2 + 5 * 2)


def test_actor_loss_does_not_differentiate_its_scale():
    values = tensor([6.0, -2.0], requires_grad=True)
    loss = losses.anchored_actor_loss(values, tensor([[0.5, 0.0]]), tensor([[0.0, 1.0]]), cloning_weight=0.4)
    assert loss.item() == pytest.approx(-2 / 4 + 0.4 * (0.25 + 1) / 2)
    loss.backward()
    assert_close(values.grad, tensor([-1 / 8, -1 / 8]))


def test_the_papers_bellman_weight_is_beta_over_the_variance():
    weights = losses.raw_bellman_weights(tensor([0.5, 4.0], requires_grad=True), beta=2)
    assert_close(weights, tensor([4.0, 0.5]))
    assert not weights.requires_grad


def test_cloning_moves_the_actions_and_not_what_they_copy():
    actions, wanted = tensor([[0.5, 0.0]], requires_grad=True), tensor([[0.0, 1.0]], requires_grad=True)
    loss = losses.cloning_loss(actions, wanted)
    loss.backward()
    assert (loss.item(), actions.grad.tolist(), wanted.grad) == (0.625, [[0.5, -1.0]], None)


def test_nudges_grow_below_the_median_and_stop_at_the_limit():
    # Mean |Q| is 10, and the last row lies 0.8 of that below the median.
    values, slopes = tensor([18.0, 10.0, 2.0]), tensor([[1.0, -2.0], [70.0, 10.0], [0.5, 0.0]])
    expected = tensor([[0.2, -0.4], [1.4, 0.2], [0.1 * (1 + 5 * 0.8), 0.0]])
    assert_close(losses.nudges(values, slopes, size=2, urgency=5, limit=1), expected)


@given(st.floats(1e-3, 1e3))
def test_nudges_do_not_depend_on_the_size_of_q(factor):
    values, slopes = tensor([-18.0, 10.0, 2.0]), tensor([[1.0], [70.0], [0.0]])
    assert_close(losses.nudges(values * factor, slopes * factor, 2, 5, 1), losses.nudges(values, slopes, 2, 5, 1))


def test_the_soft_actor_and_its_temperature_each_get_their_own_gradient():
    values, log_densities = tensor([3.0, 5.0], requires_grad=True), tensor([1.0, 2.0], requires_grad=True)
    log_temperature = tensor(math.log(2), requires_grad=True)
    loss = losses.soft_actor_loss(values, log_densities, log_temperature, target_entropy=-1)
    assert loss.item() == pytest.approx(2 * 1.5 - 4 - math.log(2) * 0.5)
    loss.backward()
    assert (values.grad.tolist(), log_densities.grad.tolist()) == ([-0.5, -0.5], [1, 1])
    assert log_temperature.grad == -0.5  # the entropy, -1.5, is under its target, so the temperature rises


def test_the_slope_penalty_sums_over_actions_and_averages_the_rest():
    assert losses.slope_penalty(tensor([[[3.0, 4.0]], [[1.0, 0.0]]])) == 13
