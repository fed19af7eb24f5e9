"""Datasets in one HDF5 file: D4RL's, d3rlpy's dumps, and robomimic's."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import h5py
import numpy as np

from uwcql.evaluator.environments import D4RL_REFERENCES
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.array_names import about_unknown_flags, find_arrays
from uwcql.trainer.data.readers.hdf5 import join_episodes, read_array
from uwcql.trainer.data.readers.replay_buffer import check_buffer, from_buffer
from uwcql.trainer.data.readers.robomimic import demo_names, read_robomimic
from uwcql.trainer.data.reading import Reading

_D4RL_NAME = re.compile(rf"({'|'.join(D4RL_REFERENCES)})[-_ ](random|medium|expert|mixed|full)", re.IGNORECASE)
# D4RL's Ant has 84 more columns, of contact forces that its simulator left at zero.
_ANT_V4_COLUMNS = 27


def read_hdf5(path: Path, reading: Reading) -> Log:
    with h5py.File(path, "r") as file:
        if "discrete_action" in file and read_array(file, "discrete_action"):
            raise UwcqlError("its discrete_action is true. uwcql needs continuous actions.")
        if "observations" not in file and demo_names(file):
            return read_robomimic(file, path.stem, reading)
        if "num_episodes" in file and "observations" not in file and "obs" not in file:
            arrays, notes = join_episodes(_d3rlpy_episodes(file)), tuple[str, ...]()
        else:
            arrays, notes = _read_flat(file, reading)
        recorded_id = np.asarray(file.attrs.get("env_id", "")).astype(str).item() or _env_from_name(path.name)
    env_id = reading.env_id or recorded_id
    if (
        env_id == "Ant-v4"
        and arrays["observations"].ndim == 2
        and not arrays["observations"][:, _ANT_V4_COLUMNS:].any()
    ):
        for name in {"observations", "next_observations"} & arrays.keys():
            arrays[name] = np.ascontiguousarray(arrays[name][:, :_ANT_V4_COLUMNS])
    log = from_buffer(arrays, path.stem, replace(reading, env_id=env_id), environment=Environment(id=recorded_id))
    return replace(log, notes=notes + log.notes)


def _env_from_name(file_name: str) -> str:
    """The environment that a D4RL file name implies, or an empty string.

    It is the v4 one, which has the same robot: D4RL's own v2 environments no longer run.
    """
    match = _D4RL_NAME.match(file_name)
    return next((f"{task}-v4" for task in D4RL_REFERENCES if match and task.lower() == match[1].lower()), "")


def _read_flat(file: h5py.File, reading: Reading) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """The arrays of a file in D4RL's layout, which d3rlpy 1.x shares, and notes on them."""
    keys = find_arrays(file, reading.repairs)
    check_buffer({name: file[key] for name, key in keys.items()})
    arrays = {name: read_array(file, key) for name, key in keys.items() if isinstance(file[key], h5py.Dataset)}
    return arrays, about_unknown_flags(file, keys)


def _d3rlpy_episodes(file: h5py.File) -> Iterator[dict[str, np.ndarray]]:
    """The per-episode arrays of a d3rlpy 2.x file. It has no observation after a last action."""
    names, widths = set(file), dict[str, int]()

    def read(key: str) -> np.ndarray:
        if key not in names:
            raise UwcqlError(f"it lacks the array {key}.")
        if (array := read_array(file, key)).ndim > 2:
            raise UwcqlError(f"{key} has shape {array.shape}. uwcql needs one row of numbers a step, not images.")
        return array.reshape(len(array), -1)

    for number in range(int(read_array(file, "num_episodes"))):
        parts = list(takewhile(names.__contains__, (f"observations_{number}_{part}" for part in count())))
        episode = {
            "observations": np.hstack([read(key) for key in parts or [f"observations_{number}"]]),
            **{name: read(f"{name}_{number}") for name in ("actions", "rewards")},
        }
        for name, array in episode.items():
            wanted = len(episode["rewards"]), widths.setdefault(name, array.shape[1])
            if array.shape != wanted:
                raise UwcqlError(f"{name}_{number} has shape {array.shape}, where {wanted} would fit the rest.")
        is_last = np.arange(len(episode["rewards"]))[::-1] == 0
        yield episode | {"terminals": is_last & bool(read_array(file, f"terminated_{number}"))}
