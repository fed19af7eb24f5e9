"""Datasets in one HDF5 file: D4RL's, and d3rlpy's dumps."""

import re
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import h5py
import numpy as np

from uwcql.evaluator.environments import D4RL_REFERENCES
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.trainer.data.dataset import check_finite, check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.flat_arrays import check_layout, find_arrays, from_arrays
from uwcql.trainer.data.readers.hdf5 import read_array
from uwcql.trainer.data.reading import Reading

_D4RL_NAME = re.compile(rf"({'|'.join(D4RL_REFERENCES)})[-_ ](random|medium|expert|mixed|full)", re.IGNORECASE)
# D4RL's Ant has 84 more columns, of contact forces that its simulator left at zero.
_ANT_V4_COLUMNS = 27


def read_hdf5(path: Path, reading: Reading) -> Log:
    with h5py.File(path, "r") as file:
        if "discrete_action" in file and read_array(file, "discrete_action"):
            raise UwcqlError("its discrete_action is true. uwcql needs continuous actions.")
        arrays = _join_episodes(file) if "num_episodes" in file and "observations" not in file else _read_flat(file)
        recorded_id = np.asarray(file.attrs.get("env_id", "")).astype(str).item() or _env_from_name(path.name)
    env_id = reading.env_id or recorded_id
    if (
        env_id == "Ant-v4"
        and arrays["observations"].ndim == 2
        and not arrays["observations"][:, _ANT_V4_COLUMNS:].any()
    ):
        for name in {"observations", "next_observations"} & arrays.keys():
            arrays[name] = np.ascontiguousarray(arrays[name][:, :_ANT_V4_COLUMNS])
    return from_arrays(arrays, path.stem, replace(reading, env_id=env_id), environment=Environment(id=recorded_id))


def _env_from_name(file_name: str) -> str:
    """The environment that a D4RL file name implies, or an empty string.

    It is the v4 one, which has the same robot: D4RL's own v2 environments no longer run.
    """
    match = _D4RL_NAME.match(file_name)
    return next((f"{task}-v4" for task in D4RL_REFERENCES if match and task.lower() == match[1].lower()), "")


def _read_flat(file: h5py.File) -> dict[str, np.ndarray]:
    """The arrays of a file in D4RL's layout, which d3rlpy 1.x shares."""
    keys = find_arrays(file)
    check_layout({name: file[key] for name, key in keys.items()})
    return {name: read_array(file, key) for name, key in keys.items()}


def _join_episodes(file: h5py.File) -> dict[str, np.ndarray]:
    """Join the per-episode arrays of a d3rlpy 2.x file end to end. It has no observation after a last action."""
    names, episodes, values = set(file), list[dict[str, np.ndarray]](), 0

    def read(key: str) -> np.ndarray:
        if key not in names:
            raise UwcqlError(f"it lacks the array {key}.")
        if (array := read_array(file, key)).ndim > 2:
            raise UwcqlError(f"{key} has shape {array.shape}. uwcql needs one row of numbers a step, not images.")
        return check_finite(array.reshape(len(array), -1), key)

    for number in range(int(read_array(file, "num_episodes"))):
        parts = list(takewhile(names.__contains__, (f"observations_{number}_{part}" for part in count())))
        episode = {
            "observations": np.hstack([read(key) for key in parts or [f"observations_{number}"]]),
            **{name: read(f"{name}_{number}") for name in ("actions", "rewards")},
        }
        for name, array in episode.items():
            wanted = len(episode["rewards"]), (episodes or [episode])[0][name].shape[1]
            if array.shape != wanted:
                raise UwcqlError(f"{name}_{number} has shape {array.shape}, where {wanted} would fit the rest.")
        is_last = np.arange(len(episode["rewards"]))[::-1] == 0
        episodes.append(
            episode | {"timeouts": is_last, "terminals": is_last & bool(read_array(file, f"terminated_{number}"))}
        )
        check_size(values := values + episode["observations"].size + episode["actions"].size)
    if not episodes:
        raise UwcqlError("it has no episodes.")
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
