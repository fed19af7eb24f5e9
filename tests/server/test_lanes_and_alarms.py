"""Episodes, local and remote: their lanes, alarms and fallback actions, and what Prometheus hears of them."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
from driving import drive
from helpers import metric, serving, uwcql, wait_for
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.client import PolicyClient, PolicyError
from uwcql.protos import limits
from uwcql.serving import LocalPolicy, PolicyServer


@pytest.fixture(params=["local", "remote"])
def open_episode(request, tiny_policy):
    with ExitStack() as stack:

        def open_episode(**alarm):
            if request.param == "local":
                return LocalPolicy(tiny_policy, **alarm).episode()
            server = stack.enter_context(PolicyServer(tiny_policy, port=0, metrics_port=0, **alarm))
            return stack.enter_context(stack.enter_context(PolicyClient(server.address)).episode())

        yield open_episode


def test_an_alarm_fires_names_the_sensor_and_stays_on_until_cleared(open_episode):
    episode = open_episode()
    healthy, position = drive(episode, 10)
    assert not any(step.alarm or step.suspects or step.alarm_level > 1 for step in healthy)
    dragged, position = drive(episode, 30, position, drag=5)
    assert (dragged[-1].alarm, dragged[-1].fallback, dragged[-1].suspects[0]) == (True, False, "obs_0")
    assert dragged[-1].uncertainty == 1
    levels = 5 * (1 - (7 / 8) ** np.arange(30)) / 4  # the drag first shows in the second observation
    assert_allclose([step.alarm_level for step in dragged], levels, atol=1e-4)
    assert [step.alarm for step in dragged] == [False] * 13 + [True] * 17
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
def test_bad_alarm_options_are_named(tiny_policy, options, cause):
    assert cause in uwcql("serve", tiny_policy, *options, status=1).stderr


def test_alarms_and_drift_reach_prometheus(server, client):
    with client.episode() as episode:
        drive(episode, 40, drag=5)
    assert metric(server.metrics_url, "uwcql_alarms_total") == 1
    mean, deviation = client.card.calibration.observation_means[0], client.card.observation_deviations[0]
    client.act([[mean - 2 * deviation, 7]] * 10_000)
    drifts = [metric(server.metrics_url, "uwcql_observation_drift", dimension=name) for name in ("obs_0", "obs_1")]
    assert drifts == pytest.approx([-2, 0], abs=0.01)


def test_gauges_show_which_episodes_have_an_alarm_or_a_fallback_on(tiny_policy):
    def gauges(model):
        names = ("open_lanes", "active_alarms", "sustained_alarms", "active_fallbacks")
        return [metric(server.metrics_url, f"uwcql_{name}", model=model) for name in names]

    policies = [f"bare={tiny_policy}", f"guarded={tiny_policy}"]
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
def test_each_model_has_only_the_fallback_that_names_it(tiny_policy, options, variable):
    policies = [f"{name}={tiny_policy}" for name in "abc"]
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
def test_a_fallback_for_several_models_must_name_one(tiny_policy, fallbacks, cause):
    options = [f"--fallback-action={each}" for each in fallbacks]
    assert cause in uwcql("serve", f"a={tiny_policy}", f"b={tiny_policy}", *options, status=1).stderr


def test_a_local_policy_opens_and_closes_like_a_client(tiny_policy):
    with LocalPolicy(tiny_policy) as policy, policy.episode() as episode:
        assert episode.act([1100, 7]).action == policy.act([1100, 7]).action == 25


def test_sends_are_answered_in_order(open_episode, tiny_policy):
    episode, rows = open_episode(), [[1100, 7], [900, 7], [1010, 7]]
    for lane, row in enumerate(rows):
        episode.send(row, [lane])
    with pytest.raises(PolicyError, match="has had no `receive`"):
        episode.act(rows[0])
    assert_array_equal([episode.receive().action for _ in rows], [[25], [75], [47.5]])
    with pytest.raises(PolicyError, match="nothing to receive"):
        episode.receive()
