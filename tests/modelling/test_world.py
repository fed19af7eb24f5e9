"""The dynamics ensemble, on small plants whose truth is known."""

import numpy as np
import oven
import pytest
import torch
from helpers import point_arrays
from torch import tensor
from torch.testing import assert_close

from uwcql.trainer import load_dataset
from uwcql.trainer.data.loading import describe
from uwcql.trainer.dynamics.checking import check
from uwcql.trainer.dynamics.ensemble import Ensemble
from uwcql.trainer.dynamics.fence import Fence
from uwcql.trainer.dynamics.fitting import fit_dynamics
from uwcql.trainer.dynamics.formula_reward import formula_reward
from uwcql.trainer.dynamics.head_start import HeadStart
from uwcql.trainer.dynamics.linear import Linear, fit_linear
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.dynamics.rollouts import Lanes, unroll


def logged_and_card(source, **reading):
    dataset = load_dataset(source, **reading)
    card = describe(dataset)
    card.reward_formula = reading.get("reward", "")
    return Logged(dataset, np.arange(len(dataset.rewards)) // 200 % 10 == 3), card


def world_of(source, steps=100, looks_back=False, threads=1, role="judge", **reading):
    logged, card = logged_and_card(source, **reading)
    with Ensemble(logged, card, [role], steps=steps, seed=0, threads=threads, looks_back=looks_back) as ensemble:
        return ensemble.world(role)


def run(world, rows, act, steps, noise):
    return unroll(world, Lanes.at(world, tensor(rows), 0), act, steps, world.even_blend, noise)[0]


@pytest.fixture(scope="module")
def oven_world(tmp_path_factory):
    log = oven.write_log(tmp_path_factory.mktemp("oven") / "oven.csv")
    return world_of(log, looks_back=True, columns=oven.COLUMNS, reward=oven.FORMULA)


def test_it_learns_a_late_plants_step_response_from_under_its_pi(oven_world):
    logged = oven_world.logged
    plain, raised = (
        run(oven_world, [300], lambda lanes, by=by: logged.actions[lanes.rows] + by, 12, noise=0).next_observations
        for by in (0, 5)
    )
    true = tensor([0] * 3 + [5 * (1 - 0.95**step) for step in range(1, 10)])
    assert_close((raised - plain)[:, 0, 0], true, atol=0.15, rtol=0.15)
    assert check(oven_world).failure is None


def test_a_setpoint_is_replayed_and_gets_no_credit_for_what_the_controller_did(oven_world):
    linear = oven_world.linear
    assert linear.replayed.tolist() == [False, True]
    assert not linear.to_changes[1 : 3 * (1 + oven_world.window) : 3].any()


def test_the_logged_actions_with_their_noise_give_the_log_back(oven_world):
    logged = oven_world.logged
    path = run(oven_world, [100], lambda lanes: logged.actions[lanes.rows], 200, noise=1)
    assert_close(path.next_observations[:, 0], logged.next_observations[100:300], atol=0.05, rtol=0)
    assert_close(path.assessed.rewards[:, 0], logged.rewards[100:300], atol=0.05, rtol=0)


def test_a_stepwise_input_that_acts_on_the_plant_is_kept_and_a_switch_that_the_plant_sets_is_predicted():
    rng, rows = np.random.default_rng(0), 6000
    feeds, valves, levels = rng.uniform(0, 1, rows // 50 + 1).repeat(50), rng.uniform(0, 1, rows), [0.0]
    for feed, valve in zip(feeds, valves, strict=False):
        levels.append(0.9 * levels[-1] + 0.3 * (feed - valve) + rng.normal(0, 0.01))
    seen = np.column_stack([levels, feeds[: rows + 1], np.array(levels) > 1]).astype("f4")
    steps = {"observations": seen[:-1], "next_observations": seen[1:], "actions": valves[:, None], "rewards": -valves}
    linear = fit_linear(logged_and_card(steps | {"terminals": np.zeros(rows)})[0], looks_back=False)
    assert linear.replayed.tolist() == [False, True, False]
    assert float(linear.to_changes[1, 0]) == pytest.approx(0.3, abs=0.01)


def test_it_doubts_actions_whose_effect_the_log_leaves_undecided():
    arrays = point_arrays()
    offsets = arrays["observations"][:, :1] - 1000
    arrays["actions"] = 50 - offsets / 10  # so the action and the position cannot be told apart
    arrays["next_observations"] = arrays["observations"] - np.hstack([offsets / 10, 0 * offsets])
    world = world_of(arrays)
    own, other = (run(world, [0], lambda lanes, by=by: world.logged.actions[lanes.rows] + by, 1, 0) for by in (0, 10))
    assert float(own.assessed.doubts) < 1 < 10 < float(other.assessed.doubts)


def test_a_last_steps_bonus_and_its_chance_are_learned():
    arrays = point_arrays(600)
    arrays["terminals"] = ends = arrays["next_observations"][:, 0] > 1250
    arrays["rewards"] = np.where(ends, 100, -1).astype("f4")
    not_ended = (ends.reshape(-1, 20).cumsum(1).ravel() - ends) == 0
    world = world_of({name: each[not_ended] for name, each in arrays.items()}, steps=700)
    lanes = Lanes.at(world, tensor([0, 0]), 0)._replace(observations=tensor([[1240.0, 7]] * 2))
    path, _ = unroll(world, lanes, lambda _: tensor([[20.0], [90]]), 1, world.even_blend)
    assert_close(path.assessed.endings[0], tensor([0.0, 1]), atol=0.02, rtol=0)
    assert_close(path.assessed.rewards[0], tensor([-1.0, 100]), atol=2, rtol=0)


def test_a_model_of_pure_noise_fails_its_check():
    rng, arrays = np.random.default_rng(0), point_arrays()
    seen = rng.normal(size=(200, 21, 2)).astype("f4")
    arrays |= {"observations": seen[:, :-1].reshape(-1, 2), "next_observations": seen[:, 1:].reshape(-1, 2)}
    assert "knows no dynamics" in check(world_of(arrays)).failure


def test_sensors_of_pure_noise_beside_a_real_one_do_not_fail_it():
    noise, arrays = np.random.default_rng(0).normal(size=(200, 21, 10)).astype("f4"), point_arrays()
    for name, steps in (("observations", noise[:, :-1]), ("next_observations", noise[:, 1:])):
        arrays[name] = np.hstack([arrays[name], steps.reshape(-1, 10)])
    result = check(world_of(arrays, reward="-abs(next_obs_0 - 1000)"))
    assert sum(result.errors) > 0.9 * sum(result.naive_errors)
    assert result.failure is None


def test_a_part_is_the_same_whoever_fits_it_and_the_judge_is_not_the_teacher():
    def predicted(**how):
        world = world_of(point_arrays(), steps=10, **how)
        path = run(world, [0, 20], lambda lanes: world.logged.actions[lanes.rows], 3, noise=1)
        return torch.cat([path.next_observations.flatten(), path.assessed.rewards.flatten()])

    assert torch.equal(alone := predicted(), predicted(threads=3))
    assert not torch.equal(alone, predicted(role="teacher"))


def test_the_fence_has_a_range_and_holes():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4000)
    ring = np.column_stack([np.cos(angles), np.sin(angles)]).astype("f4")
    logged, _ = logged_and_card(point_arrays() | {"observations": ring, "next_observations": ring[::-1].copy()})
    fence, usual, top = Fence(logged, torch.ones(2), torch.ones(1)), logged.rewards.median(), logged.rewards.max()
    places = tensor([[0.6, 0.8], [0, 0], [1.5, 0], [0.6, 0.8]])
    on, inside, outside, rich = fence(places, torch.zeros(4, 1), tensor([usual] * 3 + [top + logged.rewards.std()]))
    assert on == 0 < 3 < min(inside, outside)
    assert float(rich) == pytest.approx(1, rel=0.01)


def test_a_formula_gives_rewards_and_slopes_even_for_a_comparison():
    text = "-2 * action_0 - 100 * (next_obs_0 > 1100)"
    logged, card = logged_and_card(point_arrays(), reward=text)
    actions, after = tensor([[10.0], [10]], requires_grad=True), tensor([[1000.0, 7], [1101, 7]], requires_grad=True)
    rewards = formula_reward(text, card, logged)(after.detach(), actions, after)
    by_action, by_position = torch.autograd.grad(rewards.sum(), (actions, after))
    assert_close(rewards, tensor([-20.0, -120]))
    assert_close(by_action, tensor([[-2.0], [-2]]))
    assert by_position[0, 0] == 0 > by_position[1, 0]


@pytest.mark.parametrize("text", ["price * action_0", "-action_0"])
def test_a_formula_is_not_used_if_it_needs_other_columns_or_did_not_give_the_rewards(text):
    assert formula_reward(text, *reversed(logged_and_card(point_arrays()))) is None


def test_the_detector_starts_from_what_a_member_knows():
    rng, parts = np.random.default_rng(0), {}
    seen, levers = rng.uniform(-2, 2, (2, 4000, 1)).astype("f4")
    arrays = {"observations": seen, "actions": levers, "next_observations": seen + np.sin(2 * seen) * levers}
    logged, card = logged_and_card(point_arrays() | arrays)
    keep = {"keep": lambda name, fit: parts.setdefault(name, fit()), "looks_back": False}
    with Ensemble(logged, card, ["judge"], steps=200, seed=0, threads=1, **keep) as ensemble:
        ensemble.world("judge")
    rows = logged.observations, logged.actions, logged.next_observations
    start = HeadStart.of(Linear(**parts["linear"]), parts["judge-0"], *rows[:2], torch.empty(4000, 0))

    def error(start):
        model = DynamicsModel.from_tensors(fit_dynamics(*rows, steps=2, seed=0, start=start).state_dict())
        return float((model.predict_next(*rows[:2]).mean - rows[2]).std())

    assert error(start) < 0.1 < 0.5 < error(None)
