"""`inspect`, `report`, `estimate`, and `evaluate`'s gate."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import OWN_PACKAGE, QUICK, needs, point_arrays, uwcql, write_hdf5

from uwcql.cli.display import estimate_report
from uwcql.evaluator import evaluate
from uwcql.evaluator.rollout import roll_out
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.serving import LocalPolicy
from uwcql.trainer import estimate, train
from uwcql.trainer.data.dataset import from_episodes
from uwcql.trainer.inspection.dataset_summary import summarize_dataset
from uwcql.trainer.inspection.run_report import report_run
from uwcql.trainer.judging.behaviour import logged_value


def inspect(*arguments):
    assert uwcql("inspect", *arguments).stdout.startswith("kind ")
    return json.loads(uwcql("inspect", *arguments, "--json").stdout)


def test_inspect_tells_a_dataset_a_run_a_file_and_a_server_apart(point_file, point_run, point_policy, server):
    data, mean_return = inspect(point_file, "--references", -100, 0), point_arrays()["rewards"].sum() / 200
    sizes = [data[key] for key in ("transitions", "episodes", "terminals", "observation_size", "action_size")]
    assert sizes == [4000, 200, 0, 2, 1]
    assert (data["mean_return"], data["normalized_score"]) == pytest.approx((mean_return, 100 + mean_return))
    assert data["observations"]["obs_1"] == {"min": 7, "mean": 7, "max": 7}
    run = json.loads(uwcql("inspect", point_run, "--json").stdout)
    assert (run["kind"], run["state"], run["step"], run["settings"]["batch_size"]) == ("run", "finished", 1500, 64)
    file, live = inspect(point_policy), inspect(server.address)
    assert (file["kind"], live["kind"], live["health"], live["models"]) == ("policy", "server", "SERVING", ["point"])
    assert (live["version"], live["environment"]["id"]) == (file["version"], "Point-v0")


def test_inspect_points_out_what_is_suspect():
    arrays = point_arrays(400) | {"next_observations": None}
    position = arrays["observations"][:, 0]
    assert summarize_dataset(write_hdf5("sound.h5", arrays | {"observations": position}))["warnings"] == []
    glitchy = np.where(np.arange(8000) == 5, -99999, position)
    arrays["observations"] = np.column_stack([position, position, glitchy, np.arange(8000), np.ones(8000)])
    warnings = "\n".join(summarize_dataset(write_hdf5("odd.h5", arrays))["warnings"])
    for warning in ("copies: obs_0, obs_1", "glitches: obs_2", "clock: obs_3", "never change: obs_4"):
        assert warning in warnings
    beyond = point_arrays() | {"actions": 2 * point_arrays()["actions"]}
    assert "will be clipped: action_0" in "".join(summarize_dataset(beyond, "Point-v0")["warnings"])


def test_min_score_is_a_gate(point_policy):
    arguments = ("evaluate", point_policy, "--env", "helpers:Point-v0", "--json", "--min-score")
    passed = json.loads(uwcql(*arguments, 80, "--references", -25, 0, env=OWN_PACKAGE).stdout)
    assert passed["normalized_score"] == pytest.approx(100 + 4 * passed["mean_return"])
    failed = uwcql(*arguments, 100, "--references", -25, 0, status=1, env=OWN_PACKAGE)
    assert (json.loads(failed.stdout)["returns"], "is below 100" in failed.stderr) == (passed["returns"], True)
    with pytest.raises(UwcqlError, match="Give --references"):
        evaluate(LocalPolicy(point_policy)).require_score(0)
    with pytest.raises(UwcqlError, match="expert's higher one"):
        evaluate(LocalPolicy(point_policy), references=(1, 0))


@needs("chromium")
def test_a_browser_shows_a_runs_report_with_its_names_as_text(point_file):
    name = "<img src=x onerror=document.write(1)>"
    run = train(shutil.copy(point_file, f"{name}.h5"), out=name, env="Point-v0", **QUICK)
    report_run(run, Path("report.html"), fault="bias:step=5")
    page = Path("report.html").read_text()
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    # The page around it is the test's, and only says how the report's pictures came out.
    probe = "<script>onload = () => document.title = [...document.images].map(i => i.naturalWidth > 500)</script>"
    Path("probed.html").write_text(probe + page)
    options = "--headless --disable-gpu --no-first-run --disable-background-networking"
    options += " --disable-component-update --disable-sync"
    command = [
        "chromium",
        *options.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--user-data-dir=profile",
        "--dump-dom",
    ]
    shown = subprocess.run(
        [*command, Path("probed.html").resolve().as_uri()], capture_output=True, text=True, timeout=60
    ).stdout
    assert "<title>true,true,true,true</title>" in shown
    assert "<h1>&lt;img src=x onerror=document.write(1)&gt;</h1>" in shown


def test_a_report_from_saved_json_and_for_a_run_without_an_environment(hopper_policy, point_file):
    Path("saved.json").write_text(uwcql("evaluate", hopper_policy, "--json", "--episodes", 1).stdout)
    uwcql("report", "saved.json")
    assert "Returns in Hopper-v5" in Path("report.html").read_text()
    Path("saved.json").write_text('{"returns": [1]}')
    assert "is damaged" in uwcql("report", "saved.json", status=1).stderr
    train(point_file, **QUICK)
    report_run(None, Path("report.html"))
    assert re.findall(r'<img alt="(.*?)"', Path("report.html").read_text()) == ["Learning curves"]


def test_an_estimate_is_near_the_true_value_of_a_good_and_a_poor_policy(point_policy, other_point_policy, point_file):
    weights = 0.9 ** np.arange(20)
    paths = [point_policy, other_point_policy]
    for path, result in zip(paths, estimate(paths, point_file, discount=0.9), strict=True):
        policy = LocalPolicy(path)
        episodes = roll_out(
            Environment(id="Point-v0"), range(400), lambda rows, _, policy=policy: policy.act(rows).action
        )
        truth = np.mean([episode.rewards @ weights for episode in episodes])
        assert result.value == pytest.approx(truth, rel=0.2, abs=0.3)
        assert result.value_interval[0] < truth < result.value_interval[1]
        assert result.behaviour_value == pytest.approx((point_arrays()["rewards"].reshape(200, 20) @ weights).mean())


def test_support_falls_where_the_data_lacks_the_policys_actions(point_policy, point_file):
    arrays = point_arrays()
    arrays["actions"][:] = 50
    arrays["next_observations"] = arrays["observations"] = arrays["observations"][::20].repeat(20, axis=0)
    wide, narrow = (estimate(point_policy, data, steps=300) for data in (point_file, arrays))
    assert wide.support > 0.9 > 0.2 > narrow.support
    assert (wide.is_supported, wide.verdict, narrow.is_supported, narrow.verdict) == (True, "better", False, "unknown")


def test_the_estimate_command(point_policy, hopper_policy, point_file):
    printed = uwcql("estimate", point_policy, point_file, "--steps", 5, "--discount", 0.5, "--seed", 3).stdout
    assert "logged behaviour" in printed
    assert printed == estimate_report(estimate(point_policy, point_file, discount=0.5, steps=5, seed=3)) + "\n"
    with pytest.raises(UwcqlError, match="the policy has 11 and 3"):
        estimate(hopper_policy, point_file)


def test_episodes_that_were_cut_off_count_as_the_others_went_on():
    # One crashes at its first step, one is cut off there, and one earns 2 more.
    rewards, falls = [np.float32(each) for each in ([1], [1], [1, 2])], [np.bool(each) for each in ([1], [0], [0, 0])]
    rows = [[np.zeros((len(each) + extra, 1), "f4") for each in rewards] for extra in (1, 0)]
    data = from_episodes("three", *rows, rewards, falls)
    value, _ = logged_value(data, np.arange(3), data.episode_lengths, 0.5, np.random.default_rng(0))
    assert value == pytest.approx(1 + 0.5 * (2 / 3) * 2)
