"""The lowest MuJoCo that pyproject.toml allows, installed in front of the pinned one."""

import json
import os
import sys
import tomllib

import imageio_ffmpeg
import pytest
from helpers import ROOT, UWCQL, uwcql
from packaging.requirements import Requirement

# Gymnasium-Robotics' Fetch and Kitchen tasks are known to run with this one.
ROBOTICS_VERSION = "3.8.0"
PYTHON = (sys.executable,)


@pytest.fixture(scope="module")
def allowed():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["eval"]
    return next(requirement.specifier for requirement in map(Requirement, extra) if requirement.name == "mujoco")


@pytest.fixture(scope="module")
def oldest(allowed, tmp_path_factory):
    """The variables that make a child process import it."""
    [lowest] = [bound.version for bound in allowed if bound.operator == ">="]
    folder = tmp_path_factory.mktemp("mujoco")
    uwcql("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, f"mujoco=={lowest}", command=PYTHON)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
    assert (
        uwcql("-c", "import mujoco; print(mujoco.mj_versionString())", command=PYTHON, env=env).stdout == f"{lowest}\n"
    )
    return env


def test_the_range_has_the_version_that_fetch_and_kitchen_need(allowed):
    assert ROBOTICS_VERSION in allowed


@pytest.mark.install
def test_it_evaluates_and_films(oldest, hopper_policy):
    options = ("--episodes", 2, "--fault", "mass:step=2", "--video", "hop.mp4", "--json")
    result = json.loads(uwcql("evaluate", hopper_policy, *options, command=UWCQL, env=oldest).stdout)
    assert result["fault"]["episodes_reached"] == 2
    assert result["fault"]["returns"] != result["returns"]
    _, *frames = imageio_ffmpeg.read_frames("hop.mp4")
    assert frames[0] != frames[-1]


@pytest.mark.install
def test_the_faults_and_the_rollouts_pass_their_own_tests_on_it(oldest):
    files = (ROOT / "tests/evaluator/test_faults.py", ROOT / "tests/evaluator/test_evaluator.py")
    chosen = "starts_at_its_step or physical_faults or plain_loop or leaves_nothing_behind"
    uwcql("-m", "pytest", "-p", "no:cacheprovider", *files, "-k", chosen, command=PYTHON, env=oldest)
