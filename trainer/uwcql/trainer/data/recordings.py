"""The episodes that `uwcql serve --record` saved. They have no rewards, so they serve only to calibrate."""

from pathlib import Path

import numpy as np

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.tensors import Floats, as_floats
from uwcql.trainer.data.dataset import Dataset, check_finite, from_episodes


def recorded_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.npz"))


def read_recordings(folder: Path) -> Dataset:
    observations, actions = zip(*map(_read_episode, recorded_files(folder)), strict=True)
    if len({(seen.shape[1], done.shape[1]) for seen, done in zip(observations, actions, strict=True)}) > 1:
        raise UwcqlError(f"{folder} holds episodes of different sizes, so of different policies. Keep them apart.")
    nothing = [np.zeros(len(steps), np.float32) for steps in actions]
    return from_episodes(folder.resolve().name, observations, actions, nothing, nothing)


def _read_episode(path: Path) -> tuple[Floats, Floats]:
    try:
        with np.load(path) as file:
            observations, actions = (
                check_finite(as_floats(file[name], name), name) for name in ("observations", "actions")
            )
        if not (observations.ndim == actions.ndim == 2 and len(observations) == len(actions) + 1 > 1):
            raise ValueError(f"its arrays have the shapes {observations.shape} and {actions.shape}")
    except Exception as error:  # a damaged archive raises errors of every kind
        raise UwcqlError(f"{path} is not an episode that `uwcql serve --record` saved: {first_line(error)}") from error
    return observations, actions
