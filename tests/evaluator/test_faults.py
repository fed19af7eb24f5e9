import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.evaluator import evaluate
from uwcql.evaluator.environments import make_environment
from uwcql.evaluator.fault_report import fault_report
from uwcql.evaluator.fault_spec import FaultSpec, parse_fault
from uwcql.evaluator.faults import FAULTS
from uwcql.evaluator.watching import EpisodeRecord
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment, ReferenceReturns
from uwcql.serving import LocalPolicy

ONSET = 10
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (40, 6)).astype(np.float32)


def cheetah():
    return make_environment(Environment(id="HalfCheetah-v5"))


def play(env, actions=ACTIONS):
    return np.float32([env.reset(seed=3)[0], *(env.step(action)[0] for action in actions)])


def faulty(kind, **options):
    return FAULTS[kind](cheetah(), ONSET, **options)


@pytest.fixture(scope="module")
def healthy():
    return play(cheetah())


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_starts_at_its_step_and_is_undone_by_a_reset(kind, healthy):
    env = faulty(kind)
    assert isinstance(env, gym.Wrapper)
    first = play(env)
    assert_array_equal(first[: ONSET + 1], healthy[: ONSET + 1])
    assert np.abs(first - healthy).max() > 0.01
    assert_array_equal(play(env), first)


def test_sensor_faults_change_the_readings_as_named(healthy):
    after, deviations = slice(ONSET + 1, None), np.linspace(1, 3, 17)
    noise = (play(faulty("noise", deviations=deviations)) - healthy)[after] / deviations
    assert noise.std() == pytest.approx(0.3, abs=0.03)
    for kind, expected in [("bias", healthy[after, 8] + 2), ("stuck", healthy[ONSET, 8]), ("flip", -healthy[after, 8])]:
        readings = play(faulty(kind, index=8, deviations=deviations))
        assert_allclose(readings[after, 8], expected)
        assert_array_equal(np.delete(readings, 8, axis=1), np.delete(healthy, 8, axis=1))
    assert_array_equal(play(faulty("delay"))[ONSET + 2 :], healthy[ONSET:-2])


def test_motor_faults_equal_changed_actions():
    weakened, late = ACTIONS.copy(), ACTIONS.copy()
    weakened[ONSET:, 2] *= 0.3
    late[ONSET:] = ACTIONS[np.maximum(np.arange(ONSET, 40) - 2, ONSET)]
    assert_array_equal(play(faulty("weak-motor", index=2)), play(cheetah(), weakened))
    assert_array_equal(play(faulty("lag")), play(cheetah(), late))


def test_physical_faults_have_their_default_severities():
    def robot(kind, steps=ONSET + 1, **options):
        env = faulty(kind, **options)
        play(env, ACTIONS[:steps])
        return env.unwrapped

    assert robot("mass").model.body_mass.sum() == pytest.approx(1.5 * 14)
    assert_allclose(robot("friction").model.geom_friction[:, 0], 0.3 * 0.4)
    assert abs(robot("push").data.xfrc_applied[1, 0]) == pytest.approx(0.5 * 14 * 9.81)
    assert not robot("push", ONSET + 6).data.xfrc_applied.any()
    assert_allclose(robot("seize", index=0).model.dof_frictionloss, [0, 0, 0, 0.3 * 120, 0, 0, 0, 0, 0])


def test_a_spec_as_users_type_it():
    assert parse_fault(" Weak_Motor : Step=5, index = 2;severity=0.5,") == FaultSpec("weak-motor", 5, 0.5, 2)
    assert str(parse_fault("mass")) == "mass:step=100,severity=1.5"


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("wobble", "Choose from noise, bias"),
        ("noise:0.5", "takes step=, severity= once each"),
        ("stuck:severity=2", "takes step=, index="),
        ("bias:step=1,step=2", "once each"),
        ("bias:step=-1", "a whole number of 0 or more"),
        ("bias:severity=nan", "a number from"),
        ("delay:severity=1.5", "a whole number"),
        ("mass:severity=0", "from 0.001 to 1000"),
        ("bias:index=2", "no sensor 2: they count from 0 to 1"),
        ("mass", "MuJoCo"),
    ],
)
def test_a_bad_spec_is_named(point_policy, spec, cause):
    with pytest.raises(UwcqlError, match=cause):
        evaluate(LocalPolicy(point_policy), fault=spec)


@given(st.sampled_from(list(FAULTS)), st.lists(st.sampled_from([*":,=-.1e ", "step=", "severity=", "index=", "inf"])))
def test_any_spec_is_refused_or_reads_back_the_same(kind, parts):
    try:
        spec = parse_fault(f"{kind}:{''.join(parts)}")
    except UwcqlError:
        return
    assert str(parse_fault(str(spec))) == str(spec)
    assert math.isfinite(spec.severity or 0)


def test_the_report_counts_early_alarms_as_misses_and_leaves_out_short_episodes():
    def episode(total, length, alarm_step=None):
        return EpisodeRecord(total, False, np.zeros(length), np.zeros(length), alarm_step, ("knee",))

    broken = [episode(10, 300, 104), episode(20, 300, 160), episode(30, 300, 90), episode(40, 300), episode(0, 80)]
    report = fault_report(FaultSpec("noise"), [episode(70, 300)] * 5, broken, ReferenceReturns(random=0, expert=200))
    assert (report.return_lost, report.score_lost, report.episodes_reached) == (50, 25, 4)
    assert (report.alarm_share, report.prompt_alarm_share, report.median_delay) == (0.5, 0.25, 32)
    assert (report.delays, report.suspects) == ([4, 60, None, None, None], {"knee": 2})
