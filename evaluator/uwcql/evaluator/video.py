"""Filming one episode."""

import itertools
import math
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from uwcql.client import Policy
from uwcql.evaluator.environments import Env, make_environment
from uwcql.evaluator.rollout import Wrap, roll_out
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import Environment
from uwcql.protos.tensors import Floats
from uwcql.support.atomic_files import check_suffix, staged

MAX_FRAME_RATE = 30
_FORMATS: dict[str, dict[str, object]] = {".mp4": {}, ".gif": {"codec": "gif", "pix_fmt_out": "rgb8", "quality": None}}


def film(policy: Policy, environment: Environment, seed: int, wrap: Wrap, out: Path) -> None:
    """Film one episode into `out`, an .mp4 or .gif that plays in real time. Frames are written as they come."""
    import imageio_ffmpeg

    check_suffix(out, *_FORMATS)
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("MUJOCO_GL", "egl")
    env = wrap(make_environment(environment, render_mode="rgb_array"))
    env.reset(seed=seed)
    height, width, _ = _frame(env).shape
    steps_a_second = env.metadata.get("render_fps") or MAX_FRAME_RATE
    stride, steps = math.ceil(steps_a_second / MAX_FRAME_RATE), itertools.count()

    with staged(out) as path, policy.episode() as episode:
        options = {"fps": steps_a_second / stride, "macro_block_size": 2, **_FORMATS[out.suffix.lower()]}
        with closing(imageio_ffmpeg.write_frames(path, (width, height), **options)) as writer:
            writer.send(None)

            def choose(observations: Floats, _: list[int]) -> Floats:
                if next(steps) % stride == 0:
                    writer.send(_frame(env))
                return episode.act(observations).action

            list(roll_out(environment, [seed], choose, lambda plain: _in_place_of(plain, env)))


def _in_place_of(plain: Env, filmed: Env) -> Env:
    """Close the environment that `roll_out` made, and give it the one that renders instead."""
    plain.close()
    return filmed


def _frame(env: Env) -> np.ndarray:
    try:
        frame = np.ascontiguousarray(env.render(), np.uint8)
        if frame.ndim != 3:
            raise ValueError("it gives no RGB frames")
    except Exception as error:  # each renderer has errors of its own
        hint = "With no display, MuJoCo needs EGL (Debian's libegl1)." if isinstance(env.unwrapped, MujocoEnv) else ""
        cause = "it needs `pip install pygame-ce`" if "pygame" in str(error) else first_line(error)
        raise UwcqlError(f"Cannot render the environment: {cause}. {hint}".strip()) from error
    return frame
