"""The judge's rules: how far it looks, whom a policy must beat, and which policy a run keeps."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import point_arrays
from test_world import logged_and_card, world_of

from uwcql.trainer.dynamics.checking import ModelCheck
from uwcql.trainer.judging.choosing import prefers
from uwcql.trainer.judging.judge import Judge, Trial
from uwcql.trainer.judging.verdicts import estimate_from


def judge_of(arrays, steps=1, time_limit=0):
    card = logged_and_card(arrays)[1]
    card.environment.max_episode_steps = time_limit
    return Judge(world_of(arrays, steps=1), card, history=0, discount=1, steps=steps, seed=0)


@pytest.mark.parametrize(
    ("lengths", "timeouts", "time_limit", "horizon"),
    [
        ([20] * 50, 50, 0, 20),
        ([20] * 50, 0, 0, 20),  # a time limit that was logged as a terminal
        (range(60, 10, -1), 1, 0, 60),
        (range(60, 10, -1), 0, 0, 1000),
        (range(60, 10, -1), 0, 300, 300),
    ],
)
def test_it_looks_past_the_longest_episode_only_if_all_fell(lengths, timeouts, time_limit, horizon):
    ends = np.cumsum(lengths) - 1
    arrays = {name: each[: ends[-1] + 1] for name, each in point_arrays().items()}
    rows = np.arange(ends[-1] + 1)
    arrays |= {"timeouts": np.isin(rows, ends[:timeouts]), "terminals": np.isin(rows, ends[timeouts:])}
    assert judge_of(arrays, time_limit=time_limit).horizon == horizon


def test_beating_a_log_that_operators_spoiled_is_not_beating_its_controller():
    rng, places, levers = np.random.default_rng(0), np.zeros((300, 21)), np.zeros((300, 20))
    places[:, 0] = rng.uniform(-200, 200, 300)
    for step in range(20):
        levers[:, step] = np.where(rng.random(300) < 0.1, rng.uniform(-50, 50, 300), -places[:, step] / 10)
        places[:, step + 1] = places[:, step] + levers[:, step]
    columns = {"observations": places[:, :-1], "next_observations": places[:, 1:], "actions": levers}
    arrays = {name: each.reshape(-1, 1) for name, each in columns.items()}
    arrays |= {"rewards": -np.abs(places[:, 1:]).ravel(), "timeouts": np.arange(6000) % 20 == 19}
    world, card = world_of(arrays, steps=600), logged_and_card(arrays)[1]
    judge = Judge(world, card, history=0, discount=1, steps=600, seed=0)
    same, brisker = (
        estimate_from(judge.run(lambda lanes, gain=gain: -gain * lanes.observations, 0), judge) for gain in (0.1, 0.2)
    )
    assert same.value_interval[0] > same.behaviour_value
    assert (same.verdict, brisker.verdict) == ("unknown", "better")
    assert "than a copy of the logged controller" in same.reason


def test_an_actuator_that_the_log_never_moved_has_no_travel():
    judge = judge_of(point_arrays() | {"actions": np.full((4000, 1), 50, "f4")})
    trial = judge.run(lambda lanes: 50 + torch.sin(lanes.ages) / 100, 0)
    assert trial.travel.tolist() == [0]


def trial(value, **others):
    values = np.full(10, float(value))
    return replace(Trial(values, values, values, 1, np.ones(1), 100, {}, {}), **others)


@pytest.mark.parametrize(
    ("bold", "breach", "shaken", "is_kept", "why"),
    [
        (trial(116), None, None, True, "earns 16% more"),
        (trial(107), None, None, False, "+15.0% would be sure"),
        (trial(110), None, 120, True, "earns 10% more"),
        (trial(110), None, 110, False, "+15.0% would be sure"),
        (trial(200, travel=np.array([3.1])), None, None, False, "3.1 times as far"),
        (trial(50, support=0.5), None, None, False, "50% of its steps are in doubt"),
        (trial(200), 0.11, None, False, "breaks x<=1 in 11.0% of its steps, against 10.0%"),
        (trial(90), 0.01, None, True, "keeps to x<=1 better than the cloned one, and earns 10% less"),
        (trial(90), 0.09, None, False, "earns -10.0%"),
        (trial(10, length=10), 0, None, False, "earns -90.0%"),
    ],
)
def test_which_policy_is_kept_in_a_rough_model_with_falls(bold, breach, shaken, is_kept, why):
    judge = SimpleNamespace(check=ModelCheck(None), world=SimpleNamespace(can_end=True), scale=abs, luck=np.zeros(10))
    limits = {} if breach is None else {"x<=1": breach}
    safe = trial(100, past_limits=dict.fromkeys(limits, 0.1))
    kept, reason = prefers(replace(bold, past_limits=limits), safe, judge, lambda: (trial(shaken), safe))
    assert (kept, why in reason) == (is_kept, True)
