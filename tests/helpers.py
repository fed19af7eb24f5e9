"""Toy environments, data and process handling that the tests share."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import warm
from gymnasium import spaces
from prometheus_client.parser import text_string_to_metric_families

from uwcql.client import PolicyError

ROOT = Path(__file__).resolve().parent.parent
UWCQL = (sys.executable, "-m", "uwcql.cli")
QUICK = {"steps": 60, "actor_width": 32, "critic_width": 32, "batch_size": 64, "evaluation_episodes": 2, "threads": 1}
QUICK |= {"dynamics_steps": 20, "calibration_steps": 400, "model_share": 0}
# With the dynamics ensemble, which takes seconds however few the steps.
MODELLED = QUICK | {"model_share": 0.3}
# Enough to learn `Point` from random actions.
LEARNING = MODELLED | {"steps": 750, "imagined_share": 0.2, "discount": 0.9}
# Lets a command take `--env helpers:ID`.
OWN_PACKAGE = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))}


class Point(gym.Env):
    """Steer to position 1000 with a lever from 0 to 100, where 50 stands still. The second sensor is constant."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-200, 200)
        return self.observe(), {}

    def step(self, action):
        self.offset += float(action[0]) - 50
        return self.observe(), -abs(self.offset) / 100, False, False, {}

    def observe(self):
        return np.array([1000 + self.offset, 7.0])


class DictPoint(Point):
    """Its keys are out of alphabetical order, and one entry is nested."""

    observation_space = spaces.Dict(
        [("z", spaces.Box(-np.inf, np.inf, (1,))), ("a", spaces.Dict({"b": spaces.Box(-np.inf, np.inf, (2,))}))]
    )

    def observe(self):
        return {"z": np.float32([1000 + self.offset]), "a": {"b": np.float32([7, 8])}}


class SlowPoint(Point):
    """With the fixture `brake`, a run that scores itself here lasts long enough to be stopped, and costs little."""

    def step(self, action):
        if Path(os.environ.get("SLOW_POINT_BRAKE", "")).is_file():
            time.sleep(0.02)
        return super().step(action)


gym.register("Point-v0", Point, max_episode_steps=20)
gym.register("DictPoint-v0", DictPoint, max_episode_steps=20)
gym.register("SlowPoint-v0", SlowPoint, max_episode_steps=20)
# Without a GPU, a frame takes a tenth of a second to draw.
gym.register("ShortHopper-v0", "gymnasium.envs.mujoco.hopper_v5:HopperEnv", max_episode_steps=32)


def point_arrays(episodes=200, seed=0):
    """Random actions in `Point`, in D4RL's layout."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(0, 100, (episodes, 20))
    offsets = np.cumsum(np.column_stack([rng.uniform(-200, 200, episodes), actions - 50]), axis=1)
    observations = np.stack([1000 + offsets, np.full_like(offsets, 7)], axis=-1).astype(np.float32)
    return {
        "observations": observations[:, :-1].reshape(-1, 2),
        "next_observations": observations[:, 1:].reshape(-1, 2),
        "actions": actions.reshape(-1, 1).astype(np.float32),
        "rewards": -np.abs(offsets[:, 1:]).ravel().astype(np.float32) / 100,
        "terminals": np.zeros(episodes * 20, bool),
        "timeouts": np.arange(episodes * 20) % 20 == 19,
    }


def write_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update({name: array for name, array in arrays.items() if array is not None})
        file.attrs.update(attributes)
    return Path(path)


def write_plant_log(path, headings):
    """`Point` as a CSV file, with whole-number actions from 0 to 100 and a constant sensor."""
    arrays = point_arrays()
    columns = dict(zip(("level", "pressure"), arrays["observations"].T, strict=True))
    columns |= {"valve": arrays["actions"].round(), "profit": arrays["rewards"], "batch": np.arange(4000) // 20}
    table = np.column_stack([columns[name] for name in headings])
    np.savetxt(path, table, delimiter=",", header=",".join(headings.values()), comments="")
    return path


def write_settings(path, **settings):
    Path(path).write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    return path


def forked():
    """Like `UWCQL`, but without the wait for imports. Of the signals, it gets only SIGINT, SIGTERM and SIGKILL."""
    return (warm.python(), *UWCQL[1:])


def uwcql(*arguments, status=0, env=None, command=None):
    """Run a command to its end and check its exit status. It must never show a traceback.

    It is `forked`, unless it is quick to start anyway. With `command=UWCQL` it has a fresh interpreter.
    """
    command = command or (UWCQL if arguments[0] in ("serve", "health") else forked())
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=300, env=os.environ | (env or {})
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*arguments, ports=("--port", 0, "--metrics-port", 0), command=UWCQL, **options):
    """`uwcql serve` in a process of its own, which gets the attributes `address` and `metrics_url`."""
    with running(*command, "serve", *arguments, *ports, stdout=subprocess.PIPE, **options) as process:
        announcement = re.search(r" on (\S+), with metrics at (\S+)", process.stdout.readline())
        process.address, process.metrics_url = announcement.groups()
        yield process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read().decode()


def metric(url, name, **labels):
    """The one scraped sample with this name and these labels."""
    samples = [sample for family in text_string_to_metric_families(fetch(url)) for sample in family.samples]
    [value] = [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
    return value


def refusal(call, *arguments):
    with pytest.raises(PolicyError) as caught:
        call(*arguments)
    return caught.value.code, str(caught.value)


def needs(program):
    """CI installs each of these, so there a missing one fails the test."""
    return pytest.mark.skipif(
        not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}: see .ci/run"
    )
