import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import QUICK, ROOT, point_arrays, write_hdf5
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_file import sealed
from uwcql.serving import LocalPolicy
from uwcql.trainer import calibrate, export, train
from uwcql.trainer.exporting import from_run as exporting
from uwcql.trainer.inspection import run_report
from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.runs.folder import DYNAMICS, RunFolder
from uwcql.trainer.runs.last_export import keep_export


@pytest.fixture(scope="module")
def session(point_policy):
    return onnxruntime.InferenceSession(point_policy, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def policy(point_policy):
    return LocalPolicy(point_policy)


def test_the_file_works_alone_in_a_default_session(session, point_policy):
    assert [(tensor.name, tensor.shape) for tensor in session.get_inputs()] == [("observation", ["batch", 2])]
    outputs = session.run(None, {"observation": np.float32([[850, 7], [1150, 7], [1000, 7]])})
    named = {tensor.name: output for tensor, output in zip(session.get_outputs(), outputs, strict=True)}
    assert list(named)[:5] == ["action", "q_value", "q_variance", "novelty", "uncertainty"]
    assert {name: len(output) for name, output in list(named.items())[5:]} == {
        "surprise": 0,
        "episode_uncertainty": 0,
        "level": 0,
        "evidence": 0,
        "next_memory": 3,
    }
    assert [(output.shape, output.dtype) for output in outputs[:5]] == [((3, 1), "f4")] + [((3,), "f4")] * 4
    assert named["action"][0] > 80 > 20 > named["action"][1]
    assert (named["q_variance"] > 0).all()
    assert list(point_policy.parent.iterdir()) == [point_policy]


def test_feeding_next_memory_back_gives_an_episodes_answers(session, policy):
    observations, feed = np.float32([[850, 7], [890, 7], [1100, 7], [1070, 7]]), {}
    with policy.episode() as episode:
        steps = [episode.act(observation) for observation in observations]
    evidence, uncertainties = np.zeros((1, 10)), []
    for observation, step in zip(observations[:, None], steps, strict=True):
        names = ["next_memory", "evidence", "episode_uncertainty"]
        memory, gathered, uncertainty = session.run(names, {"observation": observation, **feed})
        evidence, feed = gathered if feed else evidence, {"memory": memory}
        assert_allclose(memory, np.hstack([observation, [step.action], evidence]), rtol=1e-5)
        uncertainties += uncertainty.tolist()
    assert evidence.max() > 1  # the jump
    assert_allclose(uncertainties, [step.uncertainty for step in steps[1:]], rtol=1e-4)


def test_calibrating_gives_a_stored_file_a_next_memory_and_leaves_one_monitor():
    stored = ROOT / "tests/stored/version-1"
    once = calibrate(stored / "policy.onnx", stored / "recording", "once.onnx")
    assert calibrate(once, stored / "recording", "twice.onnx").read_bytes() == once.read_bytes()
    onnx.checker.check_model(once, full_check=True)
    action, memory = onnxruntime.InferenceSession(once).run(["action", "next_memory"], {"observation": [[850, 7]]})
    assert memory.tolist() == [[850, 7, action.item(), *[0] * 10]]


def test_the_card_is_in_the_file_and_local_paths_are_not(session, point_policy, point_file):
    card = json.loads(session.get_modelmeta().custom_metadata_map["uwcql.model_card"])
    assert (card["format_version"], card["environment"]["id"], card["training"]["steps"]) == (1, "Point-v0", 1500)
    assert (card["dataset"]["transitions"], card["dataset"]["episodes"]) == (4000, 200)
    onnx.checker.check_model(point_policy, full_check=True)
    for path in (ROOT, point_file.parent, Path(torch.__file__).parent):
        assert str(path).encode() not in point_policy.read_bytes()


def test_a_row_gets_the_same_answer_alone_and_in_a_batch(policy):
    observations = point_arrays(episodes=2)["observations"]
    together = policy.act(observations)
    for row in (0, 17, 39):
        for alone, batched in zip(policy.act(observations[row])[:5], together[:5], strict=True):
            assert_allclose(alone, batched[row], rtol=1e-3, atol=1e-4)


def test_uncertainty_spreads_evenly_on_new_data_and_rises_off_it(point_policy, point_file):
    policy = LocalPolicy(calibrate(point_policy, point_file, "calibrated.onnx"))
    healthy = policy.act(point_arrays(seed=1)["next_observations"]).uncertainty
    assert_allclose(np.quantile(healthy, [0.25, 0.5, 0.9]), [0.25, 0.5, 0.9], atol=0.06)
    far = policy.act([[3000, 7], [30_000, 7], [1000, 12]])
    assert far.uncertainty.tolist() == [1, 1, 1]
    assert far.novelty[1] > 5 * far.novelty[0]


def test_a_proposal_changes_the_scores_and_not_the_action(policy):
    own = policy.act([1100, 7])
    assert_allclose(np.hstack(policy.score([1100, 7], own.action)[:5]), np.hstack(own[:5]), rtol=1e-3, atol=1e-4)
    wrong_way = policy.score([1100, 7], [100])
    assert wrong_way.action == own.action
    assert wrong_way.q_value < own.q_value
    assert policy.score([1100, 7], [1000]).uncertainty == 1


@given(arrays(np.float32, (3, 3), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_any_finite_input_gets_a_finite_answer_within_bounds(session, values):
    memory = np.hstack([values[::-1], np.zeros((3, 10), "f4")])
    for options in ({}, {"proposed_action": values[:, 2:]}, {"memory": memory}):
        action, *scores = session.run(None, {"observation": values[:, :2], **options})
        assert ((action >= 0) & (action <= 100)).all()
        assert np.isfinite(np.concatenate(scores, axis=None)).all()


def test_a_single_transition_exports():
    one = {name: array[:1] for name, array in point_arrays().items()}
    policy = LocalPolicy(export(train(write_hdf5("one.hdf5", one), **QUICK)))
    step = policy.act([0, 0])
    assert (step.action, step.uncertainty) == (one["actions"][0], 1)
    # The action is constant, whatever the actor's network gives, and the scores must be of that constant.
    near = one["observations"][0] + 0.1
    assert_allclose(np.hstack(policy.act(near)[:5]), np.hstack(policy.score(near, step.action)[:5]), rtol=1e-6)


def test_a_run_on_a_full_disk_exports_without_keeping_anything(point_run, point_policy, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(point_run, "run", ignore=shutil.ignore_patterns(DYNAMICS, ".export-*"))
    monkeypatch.setattr(RunFolder, "write", refuse)
    assert export(run).read_bytes() == point_policy.read_bytes()
    assert not Path(run, DYNAMICS).exists()


def test_report_takes_the_last_export_only_if_a_new_one_would_equal_it(point_run, point_policy, monkeypatch):
    run, exported = Path(shutil.copytree(point_run, "run")), []
    [copy] = run.glob(".export-*")
    assert copy.read_bytes() == point_policy.read_bytes()
    monkeypatch.setattr(run_report, "export", lambda *_, env: exported.append(env) or point_policy)
    monkeypatch.setattr(run_report, "write_report", lambda *_: None)
    monkeypatch.setitem(gym.registry, "Point-v1", replace(gym.spec("Point-v0"), id="Point-v1"))
    for env in (None, "Point-v0", "Point-v1"):
        run_report.report_run(run, Path("report.html"), episodes=1, env=env)
    assert exported == ["Point-v1"]
    for path, edit in (
        (copy, lambda content: sealed(content.replace(b"own rollouts", b"own  dataset"))),
        (copy, lambda content: content[:-1]),
        (run / "config.toml", lambda content: content.replace(b"dropout_samples = 16", b"dropout_samples = 8")),
        (run / "checkpoint.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    ):
        exported.clear()
        path.write_bytes(edit(content := path.read_bytes()))
        run_report.report_run(run, Path("report.html"), episodes=1)
        path.write_bytes(content)
        assert exported == [None]


def test_a_run_keeps_only_its_latest_export(tmp_path):
    for name in (".export-1.onnx", ".export-2.onnx"):
        keep_export(RunFolder(tmp_path), name, name.encode())
    assert [path.read_text() for path in tmp_path.iterdir()] == [".export-2.onnx"]


def test_a_file_without_variance_is_not_written(point_run, monkeypatch):
    Path("policy.onnx").write_text("the old one")
    monkeypatch.setattr(Critics, "draw_masks", lambda critics, samples, *_: torch.ones(2, 2, samples, critics.width))
    with pytest.raises(UwcqlError, match="q_variance"):
        export(point_run)
    assert [path.read_text() for path in Path().iterdir()] == ["the old one"]


@pytest.mark.parametrize(
    ("part", "weight", "output"),
    [("actor", "agent.actor.output.bias", "action"), ("detector", "novelty.layer.weight", "novelty")],
)
def test_a_file_that_differs_from_torch_is_not_written(point_run, monkeypatch, part, weight, output):
    trace = exporting.trace_parts

    def trace_then_drift(parts, card):
        graphs = trace(parts, card)
        parts[part].get_parameter(weight).mul_(1.1).add_(0.1)
        return graphs

    monkeypatch.setattr(exporting, "trace_parts", trace_then_drift)
    with pytest.raises(UwcqlError, match=f"{output} differs from torch"):
        export(point_run)
    assert not Path("policy.onnx").exists()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("checkpoint.safetensors", lambda content: content[:100], "damaged"),
        ("card.json", lambda content: content[:100], "damaged"),
        ("config.toml", lambda content: content.replace(b"version = 3", b"version = 4"), "Upgrade uwcql"),
        ("config.toml", lambda content: content.replace(b"width = 32", b"width = 16"), "does not match"),
    ],
)
def test_a_damaged_or_newer_run_is_named(point_run, name, edit, message):
    path = Path(shutil.copytree(point_run, "run"), name)
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(UwcqlError, match=message):
        export("run")


def test_other_files_are_not_taken_for_policies(point_policy):
    model = onnx.load(point_policy)
    model.metadata_props[0].value = '{"format_version": 3}'
    onnx.save(model, "newer.onnx")
    del model.metadata_props[:]
    onnx.save(model, "foreign.onnx")
    Path("cut.onnx").write_bytes(point_policy.read_bytes()[:5000])
    for name, message in [
        ("newer", "Upgrade"),
        ("foreign", "no uwcql model card"),
        ("cut", "damaged"),
        ("no", "no policy"),
    ]:
        with pytest.raises(UwcqlError, match=message):
            LocalPolicy(f"{name}.onnx")
