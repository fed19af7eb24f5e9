"""A mistake in the arguments of `evaluate` or `report` costs no episode."""

from pathlib import Path

import gymnasium as gym
import mujoco
import pytest
from helpers import Point
from typer import Typer
from typer.testing import CliRunner

from uwcql.cli.evaluating import evaluate
from uwcql.cli.inspecting import report
from uwcql.evaluator.faults import FAULTS
from uwcql.protos.errors import UwcqlError


@pytest.fixture
def refusal(other_point_policy, monkeypatch):
    monkeypatch.setattr(Point, "step", lambda *_: pytest.fail("an episode ran"))
    # Without the program's own set-up, which would take over this process's signals and log.
    app = Typer()
    for command in (evaluate, report):
        app.command()(command)

    def message(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (1, "")
        return result.stderr

    return message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--min-score 5", "Give --references"),
        ("--min-score nan --references 0 100", "No score can reach nan"),
        ("--fault bias", "ends by step 20. Start it sooner, as in bias:step=10"),
        ("--fault bias:step=20", "ends by step 20"),
        ("--video film.txt", "ends in .mp4"),
    ],
)
def test_evaluate(other_point_policy, refusal, options, cause):
    assert cause in refusal("evaluate", other_point_policy, *options.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--episodes 0", "number of episodes"),
        ("--seed -1", "0 or more"),
        ("--references 1 0", "higher one"),
        ("--fault wobble", "no fault 'wobble'"),
        ("--fault bias:step=1,index=2", "no sensor 2"),
        ("--out file/report.html", "file"),
    ],
)
def test_the_report_of_a_run_before_its_export(other_point_policy, refusal, options, cause):
    Path("file").touch()
    assert cause in refusal("report", other_point_policy.with_name("run"), *options.split())
    assert list(Path().iterdir()) == [Path("file")]


def test_the_report_of_a_folder_that_is_no_run(refusal):
    assert "run folder" in refusal("report", ".")


def test_a_motor_that_cannot_seize_shows_whichever_one_the_first_episode_draws():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.actuator_trntype[2] = mujoco.mjtTrn.mjTRN_TENDON
    for seed in range(6):
        with pytest.raises(UwcqlError, match="Motor 2 of this robot does not drive a joint"):
            FAULTS["seize"](env).reset(seed=seed)
    FAULTS["seize"](env, index=1).reset(seed=0)
