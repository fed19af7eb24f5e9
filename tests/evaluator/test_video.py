import ctypes.util
import json
import os
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from helpers import OWN_PACKAGE, Point, uwcql
from numpy.testing import assert_allclose

from uwcql.evaluator import evaluate
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy

CAN_DRAW = sys.platform != "linux" or os.environ.get("DISPLAY") or ctypes.util.find_library("EGL")


class Painted(Point):
    """The top of its picture shows the step, and the bottom the position."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def render(self):
        greys = np.clip([30 + 10 * self.steps, 128 + self.offset / 2], 0, 255)
        return np.broadcast_to(greys.repeat(16)[:, None, None], (32, 48, 3)).astype(np.uint8)


class Blank(Painted):
    def render(self):
        return np.zeros((32, 48), np.uint8)


class Headless(Painted):
    def render(self):
        raise RuntimeError("there is no screen")


for kind in (Painted, Blank, Headless):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=20)


def read(name):
    """The frames a second, and the frames."""
    about, *frames = imageio_ffmpeg.read_frames(name)
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(len(frames), *about["size"][::-1], 3)
    return about["fps"], pixels.astype(float)


@pytest.mark.skipif(not CAN_DRAW and not os.environ.get("CI"), reason="needs EGL: see .ci/run")
@pytest.mark.parametrize("name", ["hop.mp4", "hop.gif"])
def test_a_video_holds_the_first_episode_in_real_time(hopper_policy, name):
    options = ("--env", "helpers:ShortHopper-v0", "--episodes", 1, "--video", name, "--json")
    [length] = json.loads(uwcql("evaluate", hopper_policy, *options, env=OWN_PACKAGE).stdout)["lengths"]
    rate, frames = read(name)
    assert (rate, frames.shape) == (25, (-(-length // 5), 480, 480, 3))
    # The robot is tan, on a grey floor under a black sky.
    is_robot = frames[..., 0] > frames[..., 2] + 50
    shares = is_robot.mean((1, 2))
    assert ((shares > 0.005) & (shares < 0.2)).all()
    assert (np.abs(frames[0] - frames[-1]).max(-1) > 50).mean() > 0.002


def test_the_frames_are_those_of_the_policys_episode_with_the_first_seed(point_policy):
    policy, env = LocalPolicy(point_policy), Painted()
    evaluate(policy, episodes=2, env="Painted-v0", seed=3, video="point.mp4")
    observation, drawn = env.reset(seed=3)[0], []
    for _ in range(20):
        drawn.append(env.render())
        observation = env.step(policy.act(observation).action)[0]
    rate, frames = read("point.mp4")
    assert rate == 25
    assert_allclose(frames[:, [8, 24]], np.float64(drawn)[::2, [8, 24]], atol=4)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Point-v0", "Cannot make the environment Point-v0: .*render_mode"),
        ("Blank-v0", "Cannot render the environment: it gives no RGB frames"),
        ("Headless-v0", "Cannot render the environment: there is no screen"),
    ],
)
def test_an_environment_that_cannot_render_is_named(point_policy, env, message):
    with pytest.raises(UwcqlError, match=message):
        evaluate(LocalPolicy(point_policy), env=env, video="point.mp4")
    assert not list(Path().iterdir())
