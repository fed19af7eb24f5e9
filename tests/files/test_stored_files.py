"""What users stored with an earlier release still opens. stored/README.md says what wrote each file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from numpy.testing import assert_allclose

from uwcql.client import PolicyClient
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.trainer import calibrate, export, train
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.judgement import Judgement

# A sound step and then a jump, with what the release that wrote the policy answered.
ROWS = [[850, 7], [890, 7], [1100, 7]]
ACTIONS = [[86.19242], [83.23958], [20.997736]]
ALARM_LEVELS = [0, 0.5307147, 1.0508152]


@pytest.fixture(autouse=True)
def _stored(_own_folder):
    shutil.copytree(ROOT / "tests/stored/version-1", ".", dirs_exist_ok=True)


def test_a_policy_file_serves_the_same_answers():
    with (
        PolicyServer("policy.onnx", port=0, metrics_port=0) as server,
        PolicyClient(server.address) as client,
        client.episode() as episode,
    ):
        steps = [episode.act({"pressure": pressure, "level": level}) for level, pressure in ROWS]
    assert_allclose([step.action for step in steps], ACTIONS, rtol=1e-4)
    assert_allclose([step.alarm_level for step in steps], ALARM_LEVELS, rtol=1e-2)
    assert [step.suspects for step in steps] == [(), (), ("level", "pressure")]


def test_a_finished_run_exports_the_same_policy():
    assert_allclose(LocalPolicy(export("finished", "again.onnx")).act(ROWS).action, ACTIONS, rtol=1e-4)


def test_a_stopped_run_resumes_to_where_the_unbroken_one_ended():
    train("log.csv", out="stopped", resume=True)
    logged = [json.loads(line)["step"] for line in Path("stopped/metrics.jsonl").read_text().splitlines()]
    assert logged == [100, 200, 300, 400]
    # Another CPU rounds otherwise, and 200 updates magnify that.
    assert_allclose(LocalPolicy(export("stopped", "resumed.onnx")).act(ROWS).action, ACTIONS, atol=0.5)


def test_a_recording_calibrates_a_policy_file():
    policy = LocalPolicy(calibrate("policy.onnx", "recording"))
    recorded = [np.load(path)["observations"][1:] for path in Path("recording").iterdir()]
    assert policy.card.uncertainty.calibration_rows == 200
    assert_allclose(policy.card.calibration.observation_means, np.concatenate(recorded).mean(0), rtol=1e-5)
    assert_allclose(policy.act(ROWS).action, ACTIONS, rtol=1e-4)


def test_a_cloning_run_exports_the_same_novelty():
    step = LocalPolicy(export(shutil.copytree(ROOT / "tests/stored/version-1-cloned/run", "cloned"))).act(ROWS)
    assert_allclose(step.action, [[50.9332], [49.7095], [46.2821]], rtol=1e-4)
    assert_allclose(step.novelty, [0.55801, 0.52884, 1.47798], rtol=1e-3)


@pytest.mark.parametrize(("source", "tolerance"), [("policy.onnx", 1e-3), ("finished", 1e-3), ("stopped", 0.1)])
def test_a_policy_with_a_history_takes_over_as_it_did(source, tolerance):
    folder = shutil.copytree(ROOT / "tests/stored/version-2", Path("second"))
    if source == "stopped":
        train(folder / "oven.csv", out=folder / source, resume=True)
    episode = LocalPolicy(
        folder / source if source == "policy.onnx" else export(folder / source, "again.onnx")
    ).episode()
    steps = [
        episode.act([199.5, 200], applied_action=[52]),
        *map(episode.act, ([199.6, 200], [199.8, 200], [199.9, 200])),
    ]
    assert_allclose([step.action[0] for step in steps], [52.0746, 51.9303, 51.5464, 51.2307], atol=tolerance)


@pytest.mark.parametrize("source", ["policy.onnx", "finished", "stopped"])
def test_a_run_with_a_model_and_limits_acts_as_it_did(source):
    path = shutil.copytree(ROOT / "tests/stored/version-3", Path("third")) / source
    if source == "stopped":
        train(ROOT / "tests/stored/version-2/oven.csv", out=path, resume=True)
    if source != "policy.onnx":
        assert list(Judgement.of(RunFolder(path)).estimate.past_limits) == ["TI-1.PV<=204"]
        path = export(path, "again.onnx")
    episode = LocalPolicy(path).episode()
    steps = [episode.act([199.5, 200], applied_action=[52]), *map(episode.act, ([199.6, 200], [199.8, 200]))]
    assert_allclose([step.action[0] for step in steps], [52.0447, 51.9614, 51.7114], atol=1e-3)
