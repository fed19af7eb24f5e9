"""The episodes that `uwcql serve --record` saved. They have no rewards, so they serve only to calibrate."""

from pathlib import Path

import numpy as np

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats, as_floats
from uwcql.trainer.data.dataset import Dataset, check_finite, from_episodes


def recorded_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.npz"))


def read_recordings(folder: Path, card: ModelCard) -> Dataset:
    """With the observations in the order of the policy that `card` describes."""
    observations, actions = zip(*(_read_episode(path, card) for path in recorded_files(folder)), strict=True)
    nothing = [np.zeros(len(steps), np.float32) for steps in actions]
    return from_episodes(folder.resolve().name, observations, actions, nothing, nothing)


def _read_episode(path: Path, card: ModelCard) -> tuple[Floats, Floats]:
    try:
        with np.load(path) as file:
            names = file["observation_names"].tolist()
            observations, actions = (
                check_finite(as_floats(file[name], name), name) for name in ("observations", "actions")
            )
        if not (
            observations.ndim == actions.ndim == 2
            and len(observations) == len(actions) + 1 > 1
            and observations.shape[1] == len(names)
        ):
            raise ValueError(f"its arrays have the shapes {observations.shape} and {actions.shape}")
    except Exception as error:  # a damaged archive raises errors of every kind
        raise UwcqlError(f"{path} is not an episode that `uwcql serve --record` saved: {first_line(error)}") from error
    if sorted(names) != sorted(card.observation_names) or actions.shape[1] != card.action_size:
        raise UwcqlError(
            f"{path} was recorded from a policy with other sensors or actions: it has {', '.join(names)[:300]}."
        )
    return observations[:, [names.index(name) for name in card.observation_names]], actions
