import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from uwcql.trainer.dynamics.descent import student_loss, whitening_for
from uwcql.trainer.dynamics.rollouts import shares_before
from uwcql.trainer.improving import losses
from uwcql.trainer.judging.verdicts import mean_and_error


def test_trust_falls_with_doubt_past_the_usual_and_beyond_the_fence():
    trust = losses.trust(tensor([0.5, 1, 3, 1]), tensor([0.0, 0, 0, 2]), doubt_rate=0.005, fence_rate=0.3)
    assert_close(trust, tensor([1, 1, math.exp(-0.01), math.exp(-0.6)]))


def test_a_limit_costs_from_just_before_it_is_reached():
    within = losses.within_limits(tensor([[-1.0, -0.1], [0, -2], [0.9, 1.9]]))
    assert_close(within, tensor([1, math.exp(-0.03), math.exp(-0.9)]))


def test_what_is_not_kept_of_a_step_ends_at_a_given_value():
    rewards, going_on = losses.ended(tensor([2.0, 2]), tensor([1, 0.5]), kept=tensor([1, 0.75]), value=-10)
    assert_close((rewards, going_on), (tensor([2.0, -1]), tensor([1, 0.375])))


def test_lambda_returns_by_hand():
    rewards, discounts, values = tensor([[1.0], [2]]), tensor([[0.5], [0.5]]), tensor([[10.0], [20]])
    last = 2 + 0.5 * 20
    assert_close(losses.lambda_returns(rewards, discounts, values, 0.8), tensor([[1 + 0.5 * (2 + 0.8 * last)], [last]]))


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=12), st.floats(0, 1), st.floats(0, 1))
def test_with_true_values_every_lambda_gives_the_true_return(rewards, discount, decay):
    true = [0.0]
    for reward in reversed(rewards):
        true.insert(0, reward + discount * true[0])
    rewards, true = tensor(rewards)[:, None], tensor(true)[:, None]
    returns = losses.lambda_returns(rewards, torch.full_like(rewards, discount), true[1:], decay)
    assert_close(returns, true[:-1], atol=1e-3, rtol=1e-4)


def test_a_steep_slope_is_shortened_and_a_broken_one_dropped():
    slopes = tensor([[0.0, 1], [1, 0], [6, 8], [math.nan, math.inf]])  # their mean length is 3
    assert_close(losses.clipped_slopes(slopes, limit=1), tensor([[0.0, 1], [1, 0], [1.8, 2.4], [0, 0]]))


def test_the_tied_ascent_loss_is_least_where_the_slope_pays_for_the_departure():
    slopes, cloned, ties = tensor([[2.0, -1]]), tensor([[0.1, 0.1]]), tensor([4.0])
    assert float(losses.tied_ascent_loss(tensor([[0.6, 0.1]]), slopes, cloned, ties)) == pytest.approx(0.5 - 1.1)
    best = (cloned + slopes / 4).requires_grad_()
    assert_close(torch.autograd.grad(losses.tied_ascent_loss(best, slopes, cloned, ties), best)[0], torch.zeros(1, 2))


def test_weights_scale_each_term_of_the_student_loss():
    loss = student_loss(tensor([0.0, 6.0]), tensor([2.0, 2.0]), freedom=3, weights=tensor([0.0, 3]))
    assert float(loss) == pytest.approx(3 * (2 * math.log(4) + math.log(2)) / 2)


@given(st.integers(0, 99), st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5))
def test_whitening_decorrelates_in_any_units_and_drops_a_constant(seed, units):
    rows = torch.randn(300, len(units), generator=torch.Generator().manual_seed(seed)).cumsum(1) * tensor(units)
    centred = torch.cat([rows - rows.mean(0), torch.zeros(300, 1)], dim=1)
    white = centred @ whitening_for(centred, ridge=1e-9)
    assert_close(white.T @ white / 300, tensor([1.0] * len(units) + [0]).diag(), atol=1e-2, rtol=0)


def test_a_step_counts_by_what_went_on_before_it():
    assert_close(shares_before(tensor([[0.5], [0.2], [0]])), tensor([[1], [0.5], [0.1]]))


def test_what_lanes_owe_to_lucky_starts_is_taken_out():
    luck = np.array([1.0, 2, 3, 6])
    assert mean_and_error(10 + luck / 2, luck) == pytest.approx((10, 0))
    assert mean_and_error(luck, np.zeros(4)) == pytest.approx((3, math.sqrt(14 / 3 / 4)))
