"""`--limit` and `--max-move`."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import oven
import pytest
import torch
from helpers import LEARNING, QUICK, point_arrays, uwcql
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from uwcql.cli.display import estimate_report, evaluation_report, judgement_report
from uwcql.cli.options import max_moves
from uwcql.evaluator import evaluate
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.stated_limits import limit_text
from uwcql.serving import LocalPolicy
from uwcql.trainer import estimate, export, train
from uwcql.trainer.inspection.run_report import report_run
from uwcql.trainer.networks.limiter import Limiter
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.judgement import Judgement
from uwcql.trainer.settings.giving import given_settings
from uwcql.trainer.settings.stating import card_limits, parse_limit


def card_with(*limits, moves=None):
    card = ModelCard(observation_size=3, observation_names=["Tank Level", "pos[0]", "a<b"], action_size=2)
    card.MergeFrom(ModelCard(action_names=["TV1", "TV2"], action_low=[-1e6, 0], action_high=[1e6, 100]))
    card.limits.extend(card_limits(card, limits, moves or {}))
    return card


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["tank level <= 2.5"], ["Tank Level<=2.5"]),
        ([" TANK_LEVEL>-1e3 "], ["Tank Level>=-1000"]),
        (["5 ≥ pos[0]", "`a<b`<.5"], ["pos[0]<=5", "a<b<=0.5"]),
        (["10<=tv*<=80"], ["TV1<=80", "TV1>=10", "TV2<=80", "TV2>=10"]),
        (["TV2<=70", "TV2<=60", "TV2<=65", "TV2>=6", "TV2>=5"], ["TV2<=60", "TV2>=6"]),
    ],
)
def test_limits_as_users_type_them(typed, meant):
    assert [limit_text(limit) for limit in card_with(*typed).limits] == meant


@pytest.mark.parametrize(
    ("typed", "moves", "cause"),
    [
        (["TV1"], {}, "put it in quotes"),
        (["TV1<=2,5"], {}, "numbers such as 2.5"),
        (["TV1=3"], {}, "A limit is"),
        (["TV1<=TV2"], {}, "A limit is"),
        (["TV1<=1e999"], {}, "A limit is"),
        (["TV1<=" + "1" * 10**6], {}, "A limit is"),
        (["flow<=3"], {}, "no observation or action named 'flow'.* Tank Level, pos"),
        ([], {"Tank Level": 1}, "no action named 'Tank Level'.* TV1, TV2"),
        (["TV2>=60", "TV2<=50"], {}, "Nothing keeps to both TV2>=60 and TV2<=50"),
        (["TV2>=400"], {}, "ranges from 0 to 100"),
    ],
)
def test_a_limit_that_cannot_be_meant_is_refused(typed, moves, cause):
    with pytest.raises(UwcqlError, match=cause):
        card_with(*typed, moves=moves)


@given(st.text("a1.e-<=> `≤", max_size=12))
def test_any_text_is_a_limit_or_is_refused(text):
    try:
        limits = parse_limit(text)
    except UwcqlError:
        return
    assert all(limit.name in text and np.isfinite(limit.value) for limit in limits)


def test_max_move_options():
    assert max_moves(["a=b = 2", "TV1<=0.5", "TV1=3"]) == {"a=b": 2, "TV1": 0.5}
    for option in ("TV1", "2", "TV1=fast", "=2"):
        with pytest.raises(UwcqlError, match="takes NAME=X"):
            max_moves([option])


NUMBERS = st.floats(-1e5, 1e5)


@given(NUMBERS, NUMBERS, st.floats(1e-4, 1e4), NUMBERS, NUMBERS)
def test_limits_hold_to_the_last_bit(one, other, move, last, wanted):
    low, high = min(one, other), max(one, other) + 1
    limiter = Limiter(card_with(f"{low!r}<=TV1<={high!r}", moves={"TV1": move}))
    before = limiter(tensor([[last, 0]]), torch.zeros(1, 2), torch.zeros(1, 1))
    after = limiter(tensor([[wanted, 77]]), before, torch.ones(1, 1))
    (first, _), (second, free) = before[0].tolist(), after[0].tolist()
    assert low <= min(first, second) <= max(first, second) <= high
    assert abs(second - first) <= move
    assert second == pytest.approx(np.clip(np.clip(wanted, first - move, first + move), low, high), abs=0.1)
    assert free == 77


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_moves": {"action_0": 1}, "history": 0}, "Leave out --history 0"),
        ({"max_moves": {"action_0": 0}}, "greater than 0"),
        ({"limits": "obs_0<=1100", "algo": "bc", "steps": 5}, "only imagined steps can train for"),
    ],
)
def test_a_run_that_could_not_keep_a_limit_does_not_start(point_file, settings, cause):
    with pytest.raises(UwcqlError, match=cause):
        train(point_file, out="run", **settings)
    assert not Path("run").exists()


def test_action_limits_hold_in_the_served_file_and_in_the_actor_alone(point_file):
    Path("quick.toml").write_text("steps = 60\nactor_width = 16\nmodel_share = 0\ndynamics_steps = 5\nthreads = 1")
    limits = ("--limit", "action_0<=50.3", "--limit", "ACTION_0 >= 49.7", "--max-move", "action_0=0.1")
    said = uwcql("train", point_file, "--out", "run", "--config", "quick.toml", *limits).stderr
    assert re.search(r"breaks action_0<=50.3 in 49%.*breaks action_0 move<=0.1 in 99\.\d%", said, re.DOTALL)
    seen = np.random.default_rng(0).normal([1000, 7], [3000, 30], (200, 1, 2)).astype("f4")
    episode, alone = LocalPolicy(export("run")).episode(), onnxruntime.InferenceSession(export("run", actor_only=True))
    served, memory = np.array([episode.act(each).action.item() for each in seen]), np.zeros((1, 5), "f4")
    assert 49.7 <= served.min() < 49.71
    assert 50.29 < served.max() <= 50.3
    assert 0.099 < np.abs(np.diff(served)).max() <= 0.1
    for each, action in zip(seen, served, strict=True):
        own, memory = alone.run(["action", "next_memory"], {"observation": each, "memory": memory})
        assert own.item() == pytest.approx(action, abs=1e-4)

    assert "action_0 <= 50.3, action_0 >= 49.7, action_0 move<= 0.1" in uwcql("inspect", "policy.onnx").stdout
    again = given_settings("policy.onnx", {}, point_file)
    card = RunFolder(Path("run")).card()
    assert card_limits(card, again["limits"], again["max_moves"]) == list(card.limits)
    more = given_settings("policy.onnx", {"limits": ["obs_0<=5"], "max_moves": {"act*": 2}}, point_file)
    assert (more["limits"], more["max_moves"]) == ([*again["limits"], "obs_0<=5"], {"action_0": 0.1, "act*": 2})


def test_it_takes_over_from_outside_its_range_move_by_move():
    arrays = point_arrays()
    arrays["actions"] = arrays["actions"].clip(30, 70)
    policy = LocalPolicy(export(train(arrays, algo="bc", max_moves={"action_0": 1.5}, **QUICK)))
    episode = policy.episode()
    actions = [episode.act([1000, 7], applied_action=[100]).action[0], episode.act([1000, 7]).action[0]]
    assert actions == pytest.approx([98.5, 97], abs=1e-3)
    assert policy.episode().act([1000, 7], applied_action=[5000]).action[0] == 110


def test_the_critic_values_the_policy_within_its_limits(point_file):
    agent = RunFolder(train(point_file, limits="action_0<=25", max_moves={"action_0": 5}, **QUICK)).agent()
    seen, pasts = tensor([[1000.0, 7]] * 2), tensor([[1000, 7, 5, 1, 1.0], [0, 0, 0, 0, 0]])
    agent.target_actor.output.bias.fill_(9)
    actions = agent.scales.restore_actions(agent.target_actions(agent.scales.states(seen, pasts)))
    assert actions.flatten().tolist() == pytest.approx([10, 25], abs=1e-3)


def test_it_gives_up_reward_to_keep_a_temperature_under_its_limit():
    rows = oven.run(oven.PI(), 5000, seed=0)
    np.savetxt("oven.csv", rows, "%g", ",", header="TI-1.PV,TI-1.SP,HEAT.OP", comments="")
    reading = {"columns": {"obs": "TI-1.*", "action": "HEAT.OP"}, "reward": oven.FORMULA, "limits": ["ti-1.pv<=203"]}
    small = {"actor_width": 32, "critic_width": 16, "threads": 1, "dynamics_steps": 10}
    run = train("oven.csv", steps=600, imagined_share=0.4, **reading, **small)
    episode, judgement = LocalPolicy(export(run)).episode(), Judgement.of(RunFolder(run))
    own, logged = (oven.run(each, 2000, seed=3) for each in (lambda seen: episode.act(seen).action[0], oven.PI()))
    assert np.mean(own[:, 0] > 203) < 0.03 < 0.1 < np.mean(logged[:, 0] > 203)
    assert np.abs(own[:, 0] - own[:, 1])[own[:, 1] < 202].mean() < 1.5

    [share], [logged_share] = judgement.estimate.past_limits.values(), judgement.estimate.behaviour_past_limits.values()
    assert (share < 0.03, logged_share) == (True, pytest.approx(np.mean(rows[:, 0] > 203), abs=0.002))
    assert "Limit TI-1.PV<=203 is broken in" in judgement_report(judgement)
    assert "TI-1.PV<=203 is broken in" in estimate_report(estimate("policy.onnx", "oven.csv", steps=50))
    report_run(run, Path("report.html"))
    assert "Steps past TI-1.PV&lt;=203" in Path("report.html").read_text()


def test_evaluate_counts_the_steps_past_a_limit():
    limits = ["obs_0>=0", "obs_1<=6"]  # the second sensor is always 7
    run = train(point_arrays(), env="Point-v0", limits=limits, **LEARNING | {"steps": 30})
    result = evaluate(LocalPolicy(export(run)), episodes=3)
    assert result.past_limits == {"obs_0>=0": 0, "obs_1<=6": 1}
    assert "obs_1<=6 is broken in 100% of the steps" in evaluation_report(result)
