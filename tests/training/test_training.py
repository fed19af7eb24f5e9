import json
import os
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    LEARNING,
    OWN_PACKAGE,
    QUICK,
    UWCQL,
    forked,
    point_arrays,
    running,
    uwcql,
    wait_for,
    write_hdf5,
    write_settings,
)
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from uwcql.evaluator import evaluate
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving import LocalPolicy
from uwcql.trainer import export, train
from uwcql.trainer.algorithms.recipes import parse_config, used_settings
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.settings.parsing import read_settings
from uwcql.trainer.training.divergence import divergence
from uwcql.trainer.training.learner import Learner

SLOW_ENV = ("--env", "helpers:SlowPoint-v0")
SLOW = QUICK | {"steps": 330, "checkpoint_every": 100, "log_every": 30, "evaluate_every": 30, "evaluation_episodes": 1}


def state(run):
    return RunFolder(Path(run)).checkpoint().tensors


def log(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_it_learns_from_random_actions(point_policy):
    result = evaluate(LocalPolicy(point_policy))
    # Heading straight for the target earns about -1.
    assert result.dataset_return < -20
    assert result.mean_return > -4


def test_a_glitch_in_the_log_blinds_neither_the_policy_nor_its_uncertainty():
    arrays = point_arrays()
    arrays["observations"][100::500, 0] = -99_999_999
    run = train(write_hdf5("glitch.hdf5", arrays), env="Point-v0", **LEARNING)
    policy = LocalPolicy(export(run))
    assert evaluate(policy).mean_return > -4
    assert policy.act([[3000, 7], [-99_999_999, 7]]).uncertainty.tolist() == [1, 1]


def test_the_run_folder_has_the_resolved_settings_and_a_log(point_run):
    config = tomllib.loads((point_run / "config.toml").read_text())
    assert config.keys() == {"format_version", "env", *used_settings(TrainConfig())}
    assert config["batch_size"] == 64
    assert "auto" not in config.values()
    records = log(point_run)
    assert [record["step"] for record in records] == [250, 500, 750, 1000, 1250, 1500]
    assert records[-1]["mean_return"] > -4


def test_q_values_are_in_reward_units():
    arrays = point_arrays() | {"rewards": np.full(4000, 30.0)}
    timed_out = train(write_hdf5("limit.hdf5", arrays), discount=0.5, **QUICK | {"steps": 300})
    assert LocalPolicy(export(timed_out)).act([1000, 7]).q_value == pytest.approx(60, rel=0.1)
    fallen = train(write_hdf5("fall.hdf5", arrays | {"terminals": np.ones(4000)}), **QUICK | {"steps": 300})
    assert log(fallen)[-1]["q_value"] == pytest.approx(30, rel=0.1)


def test_the_penalty_lowers_the_value_of_actions_outside_the_data():
    arrays = point_arrays() | {"actions": np.full((4000, 1), 50.0)}
    path = write_hdf5("still.hdf5", arrays)
    gaps = [
        log(train(path, env="Point-v0", conservative_weight=weight, discount=0.5, **QUICK | {"steps": 300}))[-1][
            "q_gap"
        ]
        for weight in (0, 5)
    ]
    assert gaps[1] < min(gaps[0], 0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_seed_repeats_and_each_setting_matters(point_file, precision):
    def weights(**settings):
        return state(train(point_file, precision=precision, **QUICK | settings))["agent.critics.second.weight"]

    first = weights()
    assert torch.equal(first, weights())
    assert not torch.equal(first, weights(seed=1))
    assert not torch.equal(first, weights(uncertainty_weights=False))


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("changed", ["rewards", "observations", "actions"])
def test_units_do_not_change_what_is_learned(changed, factor):
    arrays = point_arrays()
    offset = 0 if changed == "rewards" else -273 * factor
    scaled = {name: array * factor + offset if name.endswith(changed) else array for name, array in arrays.items()}
    runs = (
        train(write_hdf5("log.hdf5", data), precision="float32", nudge_size=30, **QUICK) for data in (arrays, scaled)
    )
    first, second = (state(run)["agent.actor.output.weight"] for run in runs)
    assert_close(first, second, atol=1e-3, rtol=0)  # 30 updates move a weight by up to 0.05


def test_tensorboard_shows_what_the_log_holds(point_run):
    board = EventAccumulator(str(point_run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("q_value")] == [
        (record["step"], pytest.approx(record["q_value"])) for record in log(point_run) if "q_value" in record
    ]


@pytest.fixture(scope="module")
def unbroken(point_file, tmp_path_factory):
    return train(point_file, out=tmp_path_factory.mktemp("unbroken"), env="SlowPoint-v0", **SLOW)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_run_resumes_to_the_same_weights(point_file, unbroken, brake, stop):
    options = ("--out", "runs/mine", *SLOW_ENV, "--config", write_settings("slow.toml", **SLOW))
    command = (*(UWCQL if stop == signal.SIGINT else forked()), "train", point_file, *options)
    metrics = Path("runs/mine/metrics.jsonl")
    with running(*command, stderr=subprocess.PIPE, env=os.environ | OWN_PACKAGE) as process:
        wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") >= 5)
        with pytest.raises(UwcqlError, match="Another process is training"):
            train(resume=True)
        process.send_signal(stop)
        errors = process.communicate()[1]
    brake.unlink()
    saved, logged = RunFolder(Path("runs/mine")).checkpoint().step, log("runs/mine")[-1]["step"]
    if stop == signal.SIGKILL:
        assert logged - 100 <= saved < 330
    else:
        assert logged <= saved < 330
        assert process.returncode == 130
        assert "uwcql train --resume --out runs/mine" in errors
    with pytest.raises(UwcqlError, match="--unfinished"):
        export()
    with pytest.raises(UwcqlError, match="is not the data"):
        train(write_hdf5("other.hdf5", point_arrays(seed=1)), resume=True)

    run = train(shutil.copy(point_file, "moved.hdf5"), resume=True)
    assert_close(state(run), state(unbroken), rtol=0, atol=0)
    assert [record | {"seconds": 0} for record in log(run)] == [record | {"seconds": 0} for record in log(unbroken)]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("q_value")] == [record["step"] for record in log(run)]


def test_resuming_needs_the_package_of_the_environment_again(point_file, brake, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", OWN_PACKAGE["PYTHONPATH"])
    options, config = ("--out", "run", *SLOW_ENV), write_settings("slow.toml", **SLOW)
    with running(*forked(), "train", point_file, *options, "--config", config, stderr=subprocess.PIPE) as process:
        wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
        process.terminate()
        assert " ".join(("uwcql train --resume", *options)) in process.communicate()[1]
    brake.unlink()
    assert "--env PACKAGE:ID" in uwcql("train", "--resume", "--out", "run", status=1).stderr
    uwcql("train", "--resume", *options)
    assert [record["step"] for record in log("run") if "mean_return" in record] == list(range(30, 331, 30))


def test_a_broken_critic_whose_values_stay_in_range_counts_as_diverged():
    card = ModelCard(observation_size=1, action_size=1, action_low=[0], action_high=[1])
    agent = Learner(TrainConfig(discount=0.99, conservative_weight=0.25), card).agent

    def cause(variance, loss):
        metrics = {"q_value": 50.0, "q_variance": variance, "critic_loss": loss}
        return divergence({name: torch.tensor(value) for name, value in metrics.items()}, agent, largest_reward=1.75)

    # The largest value is (1.75 + 0.25) / 0.01.
    assert "no longer fits" in cause(variance=201.0**2, loss=37.0)
    assert cause(variance=199.0**2, loss=37.0) is cause(variance=201.0**2, loss=35.0) is None


def test_a_strong_penalty_is_not_taken_for_divergence():
    path = write_hdf5("flat.hdf5", point_arrays() | {"rewards": np.ones(4000)})
    assert log(train(path, discount=0, conservative_weight=5, **QUICK | {"steps": 1000}))[-1]["step"] == 1000


def test_a_run_is_never_overwritten(point_file):
    run = train(point_file, out="run", resume=True, **QUICK)
    before = (run / "checkpoint.safetensors").read_bytes()
    with pytest.raises(UwcqlError, match="already holds a run"):
        train(point_file, out="run", **QUICK)
    with pytest.raises(UwcqlError, match="was started with steps = 60"):
        train(out="run", resume=True, steps=100)
    with pytest.raises(UwcqlError, match="is not the data"):
        train(write_hdf5("other.hdf5", point_arrays(seed=1)), resume=True, out="run")
    with pytest.raises(UwcqlError, match="no run to resume in rnu"):
        train(out="rnu", resume=True)
    assert train(out="run", resume=True, device="auto") == train("run", resume=True) == run
    assert (run / "checkpoint.safetensors").read_bytes() == before
    with pytest.raises(UwcqlError, match="not an empty folder"):
        train(point_file, out=".", **QUICK)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_automatic_settings_accept_what_another_machine_chose(point_file, precision):
    run = train(point_file, precision=precision, **QUICK)
    assert train(out=run, resume=True, precision="auto", threads=0) == run


def test_a_runs_config_repeats_it(point_file):
    run = train(point_file, **QUICK)
    assert_close(state(train(config=run / "config.toml")), state(run), rtol=0, atol=0)


@pytest.mark.parametrize(("rate", "cause"), [(1e3, "times what any policy could earn"), (1e30, "no longer finite")])
def test_a_diverged_run_stops_and_is_neither_resumed_nor_exported(point_file, rate, cause):
    with pytest.raises(UwcqlError, match=f"diverged by step 10: .*{cause}"):
        train(point_file, critic_learning_rate=rate, discount=0.99, log_every=10, **QUICK)
    for action in (lambda: train(resume=True), lambda: export(unfinished=True)):
        with pytest.raises(UwcqlError, match="diverged"):
            action()


def test_settings_as_people_save_them():
    Path("saved.toml").write_bytes(b"\xef\xbb\xbf# Mine\r\n\r\nBatch-Size = 128\r\nsteps = 1e5\r\nseed = '3'\r\n")
    config = parse_config(read_settings(Path("saved.toml")))
    assert (config.batch_size, config.steps, config.seed) == (128, 100_000, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 1", "Did you mean 'batch_size'"),
        ("algo = 'iql'", "'uwcql', 'cql', 'td3bc', 'fisher-brc', 'bc'"),
        ("algo = 'bc'\ndiscount = 0.9", "discount has no effect on bc"),
        ("algo = 'cql'\npreset = 'paper'", "Leave out one of the two"),
        ("ensemble_size = 1", "2 critics or more"),
        ("steps = 0", "steps = 0 is not valid"),
        ("discount = nan", "discount = nan is not valid"),
        ("discount = 0,99", "line 1"),
        ("seed = 1\nSeed = 2", "twice"),
        ("env = 'os:Point-v0'", "'os:Point-v0' is not available"),
        ("#" * 70_000, "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_settings_are_named(point_file, text, message):
    Path("bad.toml").write_text(text)
    with pytest.raises(UwcqlError, match=message):
        train(point_file, config="bad.toml")
    assert not Path("runs").exists()


@given(st.sampled_from(sorted(TrainConfig.model_fields)), st.floats() | st.integers() | st.text() | st.lists(st.none()))
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        outcome = repr(parse_config({name: value}))
    except UwcqlError as error:
        outcome = str(error)
    assert f"{name}=" in outcome or outcome.startswith((f"The setting {name} = ", f"The setting {name} has no"))


def test_arrays_are_not_taken_for_a_folder_that_is_called_arrays():
    first = train(point_arrays(episodes=2), out="arrays", **QUICK | {"steps": 2})
    other = point_arrays(episodes=2, seed=1)
    second = train(other, out="second", **QUICK | {"steps": 2})
    assert RunFolder(first).config().dataset == RunFolder(second).config().dataset == "arrays"
    assert train(other, resume=True) == second
