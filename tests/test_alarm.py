import itertools
import json
import math
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import QUICK, metric, point_arrays, serving, uwcql, wait_for, write_hdf5
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.client import PolicyClient, PolicyError
from uwcql.evaluator import evaluate
from uwcql.protos import limits
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.engine import recording
from uwcql.serving.runtime.alarm import AlarmSettings
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer import calibrate, collect, export, load_dataset, train
from uwcql.trainer.data.holding_out import held_out_rows
from uwcql.trainer.detector.calibration import fit_tail
from uwcql.trainer.detector.monitor import evidence_model


@pytest.fixture(params=["local", "remote"])
def open_episode(request, point_policy):
    with ExitStack() as stack:

        def open_episode(**alarm):
            if request.param == "local":
                return LocalPolicy(point_policy, **alarm).episode()
            server = stack.enter_context(PolicyServer(point_policy, port=0, metrics_port=0, **alarm))
            return stack.enter_context(stack.enter_context(PolicyClient(server.address)).episode())

        yield open_episode


def drive(episode, steps, position=1150.0, drag=0.0, lever=None, tell=False):
    """Steps of `Point`, which `drag` pulls off its course. `lever` overrides the served action."""
    taken, applied = [], None
    for index in range(steps):
        taken.append(episode.act([position, 7], applied_action=applied if tell else None))
        applied = taken[-1].action if lever is None else [lever(index)]
        position += applied[0] - 50 + drag
    return taken, position


def test_an_alarm_fires_names_the_sensor_and_stays_on_until_cleared(open_episode):
    episode = open_episode()
    healthy, position = drive(episode, 10)
    assert not any(step.alarm or step.suspects or step.alarm_level > 1 for step in healthy)
    dragged, position = drive(episode, 30, position, drag=5)
    assert (dragged[-1].alarm, dragged[-1].fallback, dragged[-1].suspects[0]) == (True, False, "obs_0")
    assert dragged[-1].uncertainty == 1
    recovered, position = drive(episode, 400, position)
    assert all(step.alarm for step in recovered)
    assert recovered[-1].alarm_level < 1
    episode.clear_alarm()
    assert not drive(episode, 5, position)[0][-1].alarm


def test_a_client_can_say_what_it_applied(open_episode):
    def lever(index):
        return 30 + 40 * (index % 2)

    assert drive(open_episode(), 30, 1000, lever=lever)[0][-1].alarm
    assert not drive(open_episode(), 30, 1000, lever=lever, tell=True)[0][-1].alarm


def test_the_fallback_replaces_the_action_only_while_the_alarm_is_on(open_episode):
    episode = open_episode(fallback_action=50)
    steps, position = drive(episode, 30, drag=5)
    assert (
        [step.fallback for step in steps] == [step.alarm for step in steps] == [step.action[0] == 50 for step in steps]
    )
    assert (steps[0].fallback, steps[-1].fallback) == (False, True)
    # The fallback is remembered as the action, so standing still surprises no one.
    assert drive(episode, 400, position)[0][-1].alarm_level < 1


def test_each_lane_has_its_own_memory_until_it_is_reset(open_episode):
    episode, positions = open_episode(), np.array([1150.0, 900.0])
    for index in range(30):
        order = [0, 1] if index % 2 else [1, 0]
        step = episode.act([[positions[lane], 7] for lane in order], [5 + lane for lane in order])
        positions[order] += step.action[:, 0] - 50
        positions[1] += 5
    assert (step.alarm.tolist(), [len(names) for names in step.suspects]) == ([False, True], [0, 2])
    assert not episode.act([positions[0], 7], [5]).alarm
    assert episode.act([positions[1], 7], [6]).alarm  # being left out of a step ends nothing
    episode.reset([6])
    fresh = episode.act([800, 7], [6])
    assert (fresh.alarm, fresh.alarm_level) == (False, 0)


@pytest.mark.parametrize("method", ["reset", "clear_alarm"])
def test_a_bare_reset_or_clear_covers_every_lane(open_episode, method):
    episode = open_episode(fallback_action=50)
    assert [episode.act([[1000 + 9 * (index % 2), 7]] * 3) for index in range(99)][-1].alarm.all()
    getattr(episode, method)()
    assert not episode.act([[1000, 7]] * 3).alarm.any()


def test_lanes_are_limited(open_episode, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LANES", 2)
    episode = open_episode()
    for lane in range(5):
        episode.act([1000, 7], [lane])
        episode.reset([lane])
    with pytest.raises(PolicyError, match="limit of 2 lanes"):
        episode.act([[1000, 7]] * 3)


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
    model = evidence_model(means=np.float32([0.1, 0, 0, 0.2]), scales=np.float32([2, 1, 1, 4]), rate=0.25)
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


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--false-alarm-rate", "5"], "as 0.01 for 1%"),
        (["--fallback-action", "1,2"], "has 2 values"),
        (["--fallback-action", "101"], "not within the action bounds"),
        (["--fallback-action", "nan"], "not within the action bounds"),
        (["--fallback-action", "stop"], "must be numbers"),
    ],
)
def test_bad_alarm_options_are_named(point_policy, options, cause):
    assert cause in uwcql("serve", point_policy, *options, status=1).stderr


def test_alarms_and_drift_reach_prometheus(server, client):
    with client.episode() as episode:
        drive(episode, 40, drag=5)
    assert metric(server.metrics_url, "uwcql_alarms_total") == 1
    mean, deviation = client.card.calibration.observation_means[0], client.card.observation_deviations[0]
    client.act([[mean - 2 * deviation, 7]] * 10_000)
    drifts = [metric(server.metrics_url, "uwcql_observation_drift", dimension=name) for name in ("obs_0", "obs_1")]
    assert drifts == pytest.approx([-2, 0], abs=0.01)


def test_gauges_show_which_episodes_have_an_alarm_or_a_fallback_on(point_policy):
    def gauges(model):
        names = ("open_lanes", "active_alarms", "sustained_alarms", "active_fallbacks")
        return [metric(server.metrics_url, f"uwcql_{name}", model=model) for name in names]

    policies = [f"bare={point_policy}", f"guarded={point_policy}"]
    with PolicyServer(policies, port=0, metrics_port=0, fallback_action={"guarded": 50}) as server:
        for model, fallbacks in (("bare", 0), ("guarded", 1)):
            with PolicyClient(server.address, model=model) as client, client.episode() as episode:
                episode.act([1000, 7], [9])
                _, position = drive(episode, 30, drag=5)
                assert gauges(model) == [2, 1, 1, fallbacks]
                drive(episode, 400, position)
                assert gauges(model) == [2, 1, 0, fallbacks]
                episode.clear_alarm()
                episode.act([1000, 7], [8])
                assert gauges(model) == [3, 0, 0, 0]
            wait_for(lambda model=model: gauges(model) == [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("options", "variable"),
    [(["--fallback-action", "b=20", "--fallback-action", "c=[30]"], ""), ([], "b = 20; c=[ 30 ]")],
)
def test_each_model_has_only_the_fallback_that_names_it(point_policy, options, variable):
    policies = [f"{name}={point_policy}" for name in "abc"]
    with serving(*policies, *options, env=os.environ | {"UWCQL_FALLBACK_ACTION": variable}) as server:
        steps = [drive(PolicyClient(server.address, model=name).episode(), 30, drag=5)[0][-1] for name in "abc"]
    assert [step.action[0] if step.fallback else None for step in steps] == [None, 20, 30]


@pytest.mark.parametrize(
    ("fallbacks", "cause"),
    [
        (["50"], "must name its own"),
        (["c=50"], "the models are a, b"),
        (["a=1", "a=2"], "one fallback action for each"),
    ],
)
def test_a_fallback_for_several_models_must_name_one(point_policy, fallbacks, cause):
    options = [f"--fallback-action={each}" for each in fallbacks]
    assert cause in uwcql("serve", f"a={point_policy}", f"b={point_policy}", *options, status=1).stderr


def test_a_local_policy_opens_and_closes_like_a_client(point_policy):
    with LocalPolicy(point_policy) as policy, policy.episode() as episode:
        assert episode.act([1100, 7]).action == policy.act([1100, 7]).action


def test_without_a_simulator_the_calibration_episodes_are_kept_from_training(point_file):
    dataset = load_dataset(point_file)
    held_out = held_out_rows(dataset, seed=0)
    assert dataset.select(held_out).episode_lengths.tolist() == [20] * 20
    spoilt = point_arrays()
    spoilt["actions"][held_out] = spoilt["actions"][held_out][::-1]
    spoilt["rewards"][held_out] += 1
    policies = [LocalPolicy(export(train(source, **QUICK))) for source in (point_file, write_hdf5("spoilt.h5", spoilt))]
    for output in ("action", "q_value", "novelty"):
        assert_array_equal(*(getattr(policy.act(dataset.observations), output) for policy in policies))
    assert policies[0].card.uncertainty.calibrated_on == "episodes of its dataset that training left out"


def test_one_long_episode_gives_up_its_end():
    arrays = point_arrays() | {"timeouts": np.zeros(4000, bool)}
    assert np.flatnonzero(held_out_rows(load_dataset(write_hdf5("one.h5", arrays)), 0)).tolist() == [*range(3600, 4000)]


def test_recorded_episodes_recalibrate_a_policy_to_its_deployment(point_policy):
    starts = itertools.cycle(np.random.default_rng(0).uniform(800, 1200, 100))
    with serving(point_policy, "--record", "seen") as server, PolicyClient(server.address) as client:
        for _ in range(60):
            with client.episode() as episode:
                assert drive(episode, 40, next(starts), drag=5)[0][-1].alarm
        wait_for(lambda: len(list(Path("seen").glob("*-alarm.npz"))) == 60)
    before = point_policy.read_bytes()
    uwcql("calibrate", point_policy, "seen", "--out", "once.onnx", "--include-alarms")
    again = calibrate("once.onnx", "seen", include_alarms=True)
    assert (again.read_bytes(), point_policy.read_bytes()) == (Path("once.onnx").read_bytes(), before)
    policy = LocalPolicy(again)
    assert "episodes of seen" in policy.card.uncertainty.calibrated_on
    assert not drive(policy.episode(), 40, next(starts), drag=5)[0][-1].alarm
    assert drive(policy.episode(), 100, next(starts), drag=-5)[0][-1].alarm
    assert policy.act([1100, 7]).action == LocalPolicy(point_policy).act([1100, 7]).action


def test_a_recording_holds_what_was_applied_and_a_long_one_comes_in_parts(point_policy, monkeypatch):
    monkeypatch.setattr(recording, "STEPS_PER_FILE", 4)
    with (
        PolicyServer(point_policy, port=0, metrics_port=0, record="seen") as server,
        PolicyClient(server.address) as client,
    ):
        client.act([1000, 7])
        with client.episode() as episode:
            drive(episode, 7, 1000, lever=lambda index: 50 + index, tell=True)
    parts = [dict(np.load(path)) for path in sorted(Path("seen").iterdir())]
    assert [part["actions"].ravel().tolist() for part in parts] == [[50, 51, 52, 53], [54, 55]]
    assert [part["observations"][:, 0].tolist() for part in parts] == [
        [1000, 1000, 1001, 1003, 1006],
        [1006, 1010, 1015],
    ]
    with pytest.raises(UwcqlError, match="no rewards"):
        train("seen")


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


def test_sends_are_answered_in_order(open_episode, point_policy):
    episode, rows = open_episode(), [[1100, 7], [900, 7], [1010, 7]]
    for lane, row in enumerate(rows):
        episode.send(row, [lane])
    with pytest.raises(PolicyError, match="has had no `receive`"):
        episode.act(rows[0])
    assert_array_equal([episode.receive().action for _ in rows], LocalPolicy(point_policy).act(rows).action)
    with pytest.raises(PolicyError, match="nothing to receive"):
        episode.receive()
