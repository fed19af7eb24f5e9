"""The alarm of a detector that was really trained. server/test_lanes_and_alarms.py has the alarm's rules."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from driving import drive
from helpers import QUICK, point_arrays, serving, uwcql, wait_for, write_hdf5
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.client import PolicyClient
from uwcql.evaluator import evaluate
from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard, TrainingSummary
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.runtime.alarm import AlarmSettings
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer import calibrate, collect, export, load_dataset, train
from uwcql.trainer.data.holding_out import held_out_rows
from uwcql.trainer.detector.calibration import fit_tail
from uwcql.trainer.detector.monitor import evidence_graph
from uwcql.trainer.graphs.composing import as_model


def test_a_served_alarm_fires_names_the_sensor_and_its_evidence_fades(point_policy):
    with (
        PolicyServer(point_policy, port=0, metrics_port=0, fallback_action=50) as server,
        PolicyClient(server.address) as client,
        client.episode() as episode,
    ):
        healthy, position = drive(episode, 10)
        assert not any(step.alarm or step.suspects or step.alarm_level > 1 for step in healthy)
        dragged, position = drive(episode, 30, position, drag=5)
        assert (dragged[-1].fallback, dragged[-1].suspects[0], dragged[-1].uncertainty) == (True, "obs_0", 1)
        recovered, position = drive(episode, 400, position)
        assert all(step.alarm for step in recovered)
        assert recovered[-1].alarm_level < 1
        episode.clear_alarm()
        assert not drive(episode, 5, position)[0][-1].alarm


def test_another_action_than_the_served_one_is_a_fault_unless_it_is_told(point_policy):
    def lever(index):
        return 30 + 40 * (index % 2)

    policy = LocalPolicy(point_policy)
    assert drive(policy.episode(), 30, 1000, lever=lever)[0][-1].alarm
    assert not drive(policy.episode(), 30, 1000, lever=lever, tell=True)[0][-1].alarm


def test_the_file_alone_gives_an_episodes_scores(point_policy):
    session, episode = onnxruntime.InferenceSession(point_policy), LocalPolicy(point_policy).episode()
    observation, evidence = np.float32([[1100, 7]]), np.zeros((1, 10), "f4")
    action = episode.act(observation).action
    for _ in range(5):
        memory, observation = np.hstack([observation, action, evidence]), observation - np.float32([3, 0])
        outputs = session.run(
            ["action", "evidence", "episode_uncertainty"], {"observation": observation, "memory": memory}
        )
        action, evidence, uncertainty = outputs
        assert episode.act(observation).uncertainty == uncertainty


def test_evidence_by_hand():
    layout, means = MemoryLayout(ModelCard(observation_size=1)), np.float32([0.1, 0, 0, 0.2])
    model = as_model(evidence_graph(layout, means, scales=np.float32([2, 1, 1, 4]), rate=0.25))
    inputs = {"surprise": [[-4]], "remembered_novelty": [[8]], "previous_evidence": [[1, 1, 1, 1]]}
    [evidence] = open_session(model.SerializeToString()).run(None, {name: np.float32(x) for name, x in inputs.items()})
    size, direction = (math.tanh(0.5) ** 2 - 0.1) / 2, math.tanh(0.8)
    assert_allclose(
        evidence[0], [0.75 + size / 4, 0.75 - direction / 4, 0.75 + direction / 4, (math.tanh(0.5) - 0.2) / 4], 1e-5
    )


@pytest.mark.parametrize("rate", [0.2, 0.01, 0.001])
def test_the_threshold_extrapolates_to_the_false_alarm_rate(rate):
    levels = 2 * np.random.default_rng(0).uniform(size=2_000_000) ** -0.2  # passes x with the chance (x / 2)^-5
    threshold = AlarmSettings(rate).threshold(fit_tail(levels, np.arange(len(levels)) % 1000))
    assert 1 - (1 - (threshold / 2) ** -5) ** 1000 == pytest.approx(rate, rel=0.4)


def test_healthy_episodes_are_calibrated_and_a_fault_is_reported(point_policy):
    policy = LocalPolicy(point_policy)
    assert policy.card.uncertainty.calibrated_on == "the policy's own rollouts in Point-v0"
    assert policy.card.training.held_out_steps == 0
    result = evaluate(policy, episodes=500, fault="bias:step=3,index=0")
    assert 0.003 < result.high_uncertainty_share < 0.025
    assert result.alarm_share <= 0.01
    assert result.fault.return_lost > 5


def test_a_real_robots_faults_raise_the_alarm():
    data = collect("random", env="HalfCheetah-v5", episodes=15)
    policy = export(train(data, **QUICK | {"dynamics_steps": 300, "calibration_steps": 8000, "algo": "bc"}))
    result = json.loads(
        uwcql("evaluate", policy, "--episodes", 3, "--fault", "bias:index=4,severity=3", "--json").stdout
    )
    assert result["alarm_steps"] == [None] * 3
    assert result["mean_uncertainty"] == pytest.approx(0.5, abs=0.2)
    assert (result["fault"]["prompt_alarm_share"], result["fault"]["episodes_reached"]) == (1, 3)


def test_without_a_simulator_the_calibration_episodes_are_kept_from_training(point_file):
    dataset = load_dataset(point_file)
    held_out = held_out_rows(dataset, TrainingSummary())
    assert dataset.select(held_out).episode_lengths.tolist() == [20] * 20
    spoilt = point_arrays()
    spoilt["actions"][held_out] = spoilt["actions"][held_out][::-1]
    spoilt["rewards"][held_out] += 1
    policies = [LocalPolicy(export(train(source, **QUICK))) for source in (point_file, write_hdf5("spoilt.h5", spoilt))]
    for output in ("action", "q_value", "novelty"):
        assert_array_equal(*(getattr(policy.act(dataset.observations), output) for policy in policies))
    assert policies[0].card.uncertainty.calibrated_on == "episodes of its dataset that training left out"


def test_one_run_that_idles_at_its_end_is_calibrated_on_its_busy_part_too():
    rng, rows, position = np.random.default_rng(0), [], 0.0
    for step in range(3000):
        push = rng.normal(0, 1) if step < 2600 else rng.normal(0, 0.01)
        rows.append([position, push])
        position += 0.1 * (push - position) + 0.02 * push * rng.normal()
    seen, pushes = np.hsplit(np.float32(rows), 2)
    run = train({"observations": seen, "actions": pushes}, algo="bc", steps=5, threads=1, dynamics_steps=100)
    episode = LocalPolicy(export(run)).episode()
    assert not [episode.act(seen[step], applied_action=pushes[step - 1]) for step in range(3000)][-1].alarm


def test_recorded_episodes_recalibrate_a_policy_to_its_deployment(point_policy):
    starts = itertools.cycle(np.random.default_rng(0).uniform(800, 1200, 100))
    with serving(point_policy, "--record", "seen") as server, PolicyClient(server.address) as client:
        for _ in range(60):
            with client.episode() as episode:
                assert drive(episode, 40, next(starts), drag=5)[0][-1].alarm
        wait_for(lambda: len(list(Path("seen").glob("*-alarm.npz"))) == 60)
    with pytest.raises(UwcqlError, match="no rewards"):
        train("seen")
    before = point_policy.read_bytes()
    uwcql("calibrate", point_policy, "seen", "--out", "once.onnx", "--include-alarms")
    again = calibrate("once.onnx", "seen", include_alarms=True)
    assert (again.read_bytes(), point_policy.read_bytes()) == (Path("once.onnx").read_bytes(), before)
    policy = LocalPolicy(again)
    assert "episodes of seen" in policy.card.uncertainty.calibrated_on
    assert not drive(policy.episode(), 40, next(starts), drag=5)[0][-1].alarm
    assert drive(policy.episode(), 100, next(starts), drag=-5)[0][-1].alarm
    assert policy.act([1100, 7]).action == LocalPolicy(point_policy).act([1100, 7]).action


def test_recordings_are_matched_to_a_policy_by_name(point_policy, hopper_policy):
    Path("seen").mkdir()
    np.savez("seen/one.npz", observations=[[7, 1000], [7, 1001]], actions=[[51]], observation_names=["obs_1", "obs_0"])
    assert LocalPolicy(calibrate(point_policy, "seen", "new.onnx")).card.calibration.observation_means == [1001, 7]
    with pytest.raises(UwcqlError, match="other sensors"):
        calibrate(hopper_policy, "seen", "new.onnx")


def test_calibrate_names_its_mistakes(point_policy, hopper_policy, point_file):
    Path("empty").mkdir()
    Path("damaged").mkdir()
    Path("damaged/one.npz").write_text("cut")
    for arguments, cause in [
        ((hopper_policy, point_file, "new.onnx"), "has 2 observations and 1 actions, but the policy has 11 and 3"),
        ((point_policy, point_file, point_policy), "the policy itself"),
        ((point_policy, "empty"), "is empty"),
        ((point_policy, "damaged"), "one.npz is not an episode"),
    ]:
        with pytest.raises(UwcqlError, match=cause):
            calibrate(*arguments)
