"""The default recipe from end to end: what it gains, when it holds back, and what it says."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import oven
import pytest
import torch
from helpers import LEARNING, MODELLED, QUICK, point_arrays, uwcql
from torch.testing import assert_close

from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import estimate, export, train
from uwcql.trainer.dynamics.ensemble import Ensemble
from uwcql.trainer.improving.improver import Improver
from uwcql.trainer.inspection.run_report import report_run
from uwcql.trainer.inspection.run_summary import summarize_run
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.judgement import Judgement

SMALL = {"actor_width": 32, "critic_width": 16, "threads": 1, "dynamics_steps": 10}


@pytest.fixture(scope="module")
def sluggish_run(made_once):
    """On the log of a PI that is tuned far too gently."""

    def make(folder):
        rows = oven.run(sluggish(), 5000, seed=0)
        np.savetxt(folder / "oven.csv", rows, "%g", ",", header="TI-1.PV,TI-1.SP,HEAT.OP", comments="")
        reading = {"columns": {"obs": "TI-1.*", "action": "HEAT.OP"}, "reward": oven.FORMULA}
        return train(folder / "oven.csv", out=folder / "run", steps=600, imagined_share=0.3, **reading, **SMALL)

    return made_once("sluggish", make)


def sluggish():
    return oven.PI(0.7, 0.04)


def cost_and_travel(controller):
    rows = oven.run(controller, 2000, seed=9)
    return np.abs(rows[:, 0] - rows[:, 1]).mean(), np.abs(np.diff(rows[:, 2])).mean()


def test_it_beats_a_pi_that_never_explored_and_says_so(sluggish_run):
    episode, judgement = LocalPolicy(export(sluggish_run)).episode(), Judgement.of(RunFolder(sluggish_run))
    cost, travel = np.divide(cost_and_travel(lambda seen: episode.act(seen).action[0]), cost_and_travel(sluggish()))
    assert cost < 0.85
    assert travel < 3
    assert (judgement.kept, judgement.estimate.verdict) == ("improved", "better")
    low, high = np.divide(judgement.estimate.value_interval, judgement.estimate.behaviour_value)
    assert high - 0.1 < cost < low < 1


def test_train_inspect_and_the_report_show_the_verdict_and_the_models_check(sluggish_run):
    run = shutil.copytree(sluggish_run, "run")
    printed = uwcql("train", "--resume", "--out", run).stdout
    assert re.match(r"Kept the improved policy: it earns \d+% more.*\nVerdict against the log: better", printed)
    summary = json.loads(uwcql("inspect", run, "--json").stdout)
    model = summary["dynamics_model"]
    assert (summary["kept"], summary["estimate"]["verdict"], model["check"]) == ("improved", "better", "passed")
    assert model["first_error"] < model["last_error"] < model["last_naive_error"]
    report_run(run, Path("report.html"))
    assert "The model's predictions over the log" in Path("report.html").read_text()

    Path(run, "judgement.json").write_text("{")
    with pytest.raises(UwcqlError, match=r"judgement.json is damaged"):
        summarize_run(RunFolder(Path(run)))


def test_the_critic_is_trained_for_the_actor_that_was_kept(sluggish_run):
    run = RunFolder(sluggish_run)
    agent = run.agent()
    assert_close(agent.target_actor.state_dict(), agent.actor.state_dict())
    assert ["q_value" in line for line in run.logged()] == [False, True, True]


def test_with_a_model_that_fails_its_check_it_keeps_the_clone():
    seen = np.random.default_rng(0).normal(size=(200, 21, 2)).astype("f4")
    arrays = point_arrays() | {
        "observations": seen[:, :-1].reshape(-1, 2),
        "next_observations": seen[:, 1:].reshape(-1, 2),
    }
    runs = [RunFolder(train(arrays, tie_weight=tie, **MODELLED)) for tie in (0, 100)]
    judgement = Judgement.of(runs[0])
    assert (judgement.kept, judgement.estimate.verdict) == ("cloned", "unknown")
    assert "failed its check" in judgement.why
    assert_close(*(run.agent().actor.state_dict() for run in runs), atol=0, rtol=0)


def test_where_the_log_cannot_be_beaten_it_keeps_the_clone():
    arrays = point_arrays() | {"rewards": np.ones(4000)}
    judgement = Judgement.of(RunFolder(train(arrays, **MODELLED)))
    assert (judgement.kept, judgement.estimate.verdict, judgement.check.failure) == ("cloned", "unknown", None)


@pytest.mark.parametrize(
    ("kind", "method", "call"),
    [(Ensemble, "_check_not_stopped", 25), (Improver, "update", 3), (Ensemble, "_check_not_stopped", 70)],
    ids=["in a teacher's fit", "while imagining", "in a judge's fit"],
)
def test_a_run_resumes_exactly_from_any_stage(point_file, monkeypatch, kind, method, call):
    settings = MODELLED | {"history": 2}
    unbroken, real, calls = RunFolder(train(point_file, out="unbroken", **settings)), getattr(kind, method), []

    def stopping(*arguments):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(kind, method, stopping)
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved"):
        train(point_file, out="stopped", **settings)
    fitted = {path: path.stat().st_mtime_ns for path in Path("stopped/ensemble").iterdir()}
    resumed = RunFolder(train(out="stopped", resume=True))
    assert_close(resumed.checkpoint().tensors, unbroken.checkpoint().tensors, atol=0, rtol=0)
    assert Judgement.of(resumed) == Judgement.of(unbroken)
    assert len(fitted) > 1
    assert fitted == {path: path.stat().st_mtime_ns for path in fitted}


def forked_demonstrations(switch_chance):
    """A point moves up, and for its first five steps also to one side, which it may swap at any step."""
    rng, sides = np.random.default_rng(0), np.zeros((300, 30))
    sides[:, :5] = np.where(rng.random((300, 5)) < [0.5, *[switch_chance] * 4], -1, 1).cumprod(1)
    actions = np.stack([0.8 * sides, np.full_like(sides, 0.5)], axis=2) + rng.normal(0, 0.05, (300, 30, 2))
    starts = rng.uniform([-1, 0], [1, 0.01], (300, 1, 2))
    places = np.concatenate([starts, starts + 0.05 * actions.cumsum(1)], axis=1)
    steps = {"observations": places[:, :-1], "next_observations": places[:, 1:], "actions": actions}
    return {name: each.reshape(-1, 2) for name, each in steps.items()} | {"timeouts": np.arange(9000) % 30 == 29}


@pytest.mark.parametrize(("switch_chance", "one_route", "sideways"), [(0, True, 0.8), (0, False, 0), (0.5, True, 0)])
def test_of_two_routes_one_is_cloned_but_of_a_dither_the_mean(switch_chance, one_route, sideways):
    settings = {"algo": "bc", "steps": 2000, "history": 0, "actor_width": 32, "batch_size": 64, "threads": 1}
    agent = RunFolder(train(forked_demonstrations(switch_chance), one_route=one_route, **settings)).agent()
    actions = agent.choose(np.float32([[-0.3, 0.005], [0, 0.03], [0.3, 0.05]]))
    assert_close(torch.tensor(actions[:, 0]), torch.full((3,), float(sideways)), atol=0.25, rtol=0)


def test_estimate_ranks_several_policies(point_policy, other_point_policy, point_file):
    arguments = ("estimate", other_point_policy, point_policy, point_file, "--steps", 300)
    first, second = json.loads(uwcql(*arguments, "--json").stdout)["policies"]
    assert [(each["rank"], each["policy"]) for each in (first, second)] == [
        (1, str(point_policy)),
        (2, str(other_point_policy)),
    ]
    assert first["verdict"] == "better"
    assert re.search(
        rf"\n1 +{re.escape(str(point_policy))} .* better: .*\n2 .*\n +logged behaviour", uwcql(*arguments).stdout
    )


def test_a_policy_that_steers_the_wrong_way_is_never_called_better(point_file, point_policy):
    arrays = point_arrays()
    arrays["actions"] = (50 + (arrays["observations"][:, :1] - 1000) / 20).clip(0, 100)
    wrong = export(train(arrays, algo="bc", **QUICK | {"steps": 200}))
    assert estimate(wrong, point_file, steps=300).verdict == "worse"


def test_policies_are_compared_by_their_columns_names(point_policy):
    arrays = point_arrays()
    columns = [
        *arrays["observations"].T,
        (50 - (arrays["observations"][:, 0] - 1000) / 5).clip(0, 100),
        arrays["rewards"],
    ]
    header = {"delimiter": ",", "header": "level,pressure,action,reward,episode", "comments": ""}
    np.savetxt("copied.csv", np.column_stack([*columns, np.arange(4000) // 20]), **header)
    np.savetxt(
        "random.csv", np.column_stack([*columns[:2], arrays["actions"], columns[3], np.arange(4000) // 20]), **header
    )
    settings = QUICK | {"algo": "bc", "steps": 300, "history": 1}
    paths = [
        export(train("copied.csv", columns={"obs": order}, **settings), f"{order[0]}.onnx")
        for order in (["level", "pressure"], ["pressure", "level"])
    ]
    together, alone = estimate(paths, "random.csv", steps=300)[1], estimate(paths[1], "random.csv", steps=300)
    assert together.value == pytest.approx(alone.value, rel=0.1)
    with pytest.raises(UwcqlError, match=r"point.onnx has other observations than the first policy"):
        estimate([paths[0], point_policy], "random.csv")


def test_units_do_not_change_what_is_gained():
    arrays = point_arrays()
    factors = {
        "rewards": (1000, 0),
        "observations": (0.001, -0.273),
        "next_observations": (0.001, -0.273),
        "actions": (1000, 5),
    }
    arrays |= {name: arrays[name] * factor + offset for name, (factor, offset) in factors.items()}
    scaled, plain = (RunFolder(train(data, **LEARNING)) for data in (arrays, point_arrays()))
    assert Judgement.of(scaled).kept == "improved"
    assert Judgement.of(scaled).estimate.value == pytest.approx(1000 * Judgement.of(plain).estimate.value, rel=0.1)


def test_each_setting_of_the_imagined_steps_matters():
    arrays = point_arrays()
    offsets = arrays["observations"][:, :1] - 1000
    arrays["actions"] = 50 - offsets / 10  # so any other action is in doubt
    arrays["next_observations"] = arrays["observations"] - np.hstack([offsets / 10, 0 * offsets])

    def imagined(**settings):
        logged = RunFolder(train(arrays, **MODELLED | {"log_every": 1} | settings)).logged()
        return [(line["imagined_reward"], line["imagined_trust"]) for line in logged if "imagined_trust" in line]

    usual, tied, trusting = (
        imagined(),
        imagined(tie_weight=1e6),
        imagined(doubt_weight=0, fence_weight=0, imagined_share=0.2),
    )
    assert (len(usual), len(trusting)) == (5, 12)
    assert usual[0] == tied[0]
    assert usual[-1] != tied[-1]
    assert min(trust for _, trust in usual) < 1 == min(trust for _, trust in trusting)
