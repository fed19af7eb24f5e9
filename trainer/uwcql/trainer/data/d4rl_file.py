"""D4RL's HDF5 layout: flat arrays, with the episodes end to end."""

import logging
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from uwcql.evaluator.environments import D4RL_REFERENCES
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.protos.tensors import Flags, Floats, as_floats
from uwcql.trainer.data.dataset import ROUNDING, Dataset, check_finite, check_size
from uwcql.trainer.data.hdf5 import read_array

logger = logging.getLogger(__name__)

REQUIRED = ("observations", "actions", "rewards", "terminals")
# d3rlpy marks every episode's end as `episode_terminals`, where D4RL marks the time limits as `timeouts`.
OPTIONAL = ("next_observations", "timeouts", "episode_terminals")
_D4RL_NAME = re.compile(rf"({'|'.join(D4RL_REFERENCES)})[-_ ](random|medium|expert|mixed|full)", re.IGNORECASE)
# D4RL's Ant has 84 more columns, of contact forces that its simulator left at zero.
_ANT_V4_COLUMNS = 27


def read_d4rl(path: Path, env_id: str | None = None) -> Dataset:
    """`env_id` gives the time limit of a file that does not mark its time limits."""
    with h5py.File(path, "r") as file:
        arrays = _read_arrays(file)
        recorded_id = np.asarray(file.attrs.get("env_id", "")).astype(str).item() or _env_from_name(path.name)
    env_id = env_id or recorded_id
    for name in {"observations", "next_observations"} & arrays.keys():
        if env_id == "Ant-v4" and not arrays[name][:, _ANT_V4_COLUMNS:].any():
            arrays[name] = np.ascontiguousarray(arrays[name][:, :_ANT_V4_COLUMNS])

    observations, terminals = arrays["observations"], arrays["terminals"]
    ends = _episode_ends(arrays, env_id)
    last_rows = np.flatnonzero(ends)
    first_rows = np.concatenate([[0], last_rows[:-1] + 1])
    following_rows = np.minimum(last_rows + 1, len(ends) - 1)

    # A step at a time limit is usable only if the file has its real successor. A terminal step needs none.
    if "next_observations" in arrays:
        next_observations = arrays["next_observations"]
        # Files made by shifting `observations` up a row put the next episode's start here.
        unknown = (next_observations[last_rows] == observations[following_rows]).all(axis=1)
        unknown_successors = last_rows[unknown & (following_rows > last_rows)]
    else:
        next_observations = np.roll(observations, -1, axis=0)
        unknown_successors = last_rows
    next_observations[unknown_successors] = observations[unknown_successors]
    usable = np.ones_like(ends)
    usable[unknown_successors] = terminals[unknown_successors]
    if not usable.any():
        raise UwcqlError("no step in it has a known next observation.")

    rows = slice(None) if usable.all() else usable
    return Dataset(
        name=path.stem,
        observations=observations[rows],
        actions=arrays["actions"][rows],
        rewards=arrays["rewards"][rows],
        next_observations=next_observations[rows],
        terminals=terminals[rows],
        episode_lengths=np.add.reduceat(usable, first_rows, dtype=np.int64),
        episode_returns=np.add.reduceat(arrays["rewards"], first_rows, dtype=np.float64),
        environment=Environment(id=recorded_id),
    )


def _env_from_name(file_name: str) -> str:
    """D4RL's own v2 environments no longer run; v4 has the same robots."""
    match = _D4RL_NAME.match(file_name)
    return next((f"{task}-v4" for task in D4RL_REFERENCES if match and task.lower() == match[1].lower()), "")


def _read_arrays(file: h5py.File) -> dict[str, Any]:
    keys = {key.lower(): key for key in file}
    if missing := [name for name in REQUIRED if name not in keys]:
        raise UwcqlError(f"it lacks the arrays {', '.join(missing)}; it has {', '.join(list(file)[:20]) or 'none'}.")
    if len(keys) < len(file):
        raise UwcqlError("it has two arrays whose names differ only in letter case.")
    stored = {name: file[keys[name]] for name in (*REQUIRED, *OPTIONAL) if name in keys}
    for name, array in stored.items():
        if not isinstance(array, h5py.Dataset) or array.dtype.kind not in "biuf" or not array.shape or not array.size:
            raise UwcqlError(f"{name} is empty or is not an array of numbers.")
        if len(array) != len(stored["observations"]):
            raise UwcqlError(f"{name} has {len(array)} rows, but observations has {len(stored['observations'])}.")
        if array.ndim > 2:
            raise UwcqlError(f"{name} has shape {array.shape}. uwcql needs one row of numbers a step, not images.")
        if name.endswith("observations") and array.size != stored["observations"].size:
            raise UwcqlError(f"{name} has shape {array.shape}, but observations has {stored['observations'].shape}.")
    if stored["actions"].dtype.kind != "f":
        raise UwcqlError("its actions are whole numbers. uwcql needs continuous actions, stored as floats.")
    check_size(stored["observations"].size + stored["actions"].size)
    return {name: _convert(name, read_array(file, keys[name])) for name in stored}


def _convert(name: str, stored: np.ndarray) -> Floats | Flags:
    is_table = name.endswith(("observations", "actions"))
    if not is_table and stored.size != len(stored):
        raise UwcqlError(f"{name} has shape {stored.shape}, but must have one value a step.")
    shape = (len(stored), -1) if is_table else (-1,)
    exact = stored.reshape(shape)
    values = check_finite(as_floats(exact, name), name)
    if name == "observations" and exact.dtype.itemsize > values.dtype.itemsize:
        _check_precision(exact)
    if is_table or name == "rewards":
        return values
    if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
        raise UwcqlError(f"{name} has {values[odd[0]]} at row {odd[0]}, where only 0 or 1 can stand.")
    return values.astype(bool)


def _check_precision(observations: np.ndarray) -> None:
    """Policies take float32, which would erase a signal that rides on a far larger offset, as a timestamp does."""
    offset, spread = np.abs(observations[0]), np.ptp(observations, axis=0)
    # Smaller offsets and spreads than these are a constant with a simulator's rounding on it.
    if (lost := np.flatnonzero((offset > 10) & (spread > 1e-12 * offset) & (spread < 4 * ROUNDING * offset))).size:
        raise UwcqlError(
            f"column {lost[0]} of observations varies by only {spread[lost[0]]:.3g} around {offset[lost[0]]:.3g}, "
            "which float32 cannot hold. Subtract that offset, here and when you call the policy."
        )


def _episode_ends(arrays: dict[str, Any], env_id: str) -> Flags:
    ends: Flags = arrays["terminals"].copy()
    ends[-1] = True  # files are cut at a row count
    if marks := [arrays[name] for name in ("timeouts", "episode_terminals") if name in arrays]:
        ends |= np.any(marks, axis=0)
        return ends

    if "next_observations" in arrays:
        jumps = (arrays["next_observations"][:-1] != arrays["observations"][1:]).any(axis=1)
        if 0 < jumps.sum() < len(jumps) / 2:  # more than that means shuffled rows, not episodes
            ends[:-1] |= jumps
            return ends
    spec = gym.registry.get(env_id)
    if spec and (limit := spec.max_episode_steps):
        start = 0
        for end in np.flatnonzero(ends).tolist():
            ends[start + limit - 1 : end : limit] = True
            start = end + 1
    else:
        logger.warning("The file has no `timeouts` and no known environment: episodes end only at its `terminals`.")
    return ends
