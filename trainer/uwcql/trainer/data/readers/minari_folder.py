"""Minari datasets: reading and writing their folders."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import minari
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.dataset.minari_dataset import DATASET_NAME_RE, NAMESPACE_RE, VERSION_RE
from minari.dataset.minari_storage import MinariStorage

from uwcql.evaluator.environments import Env, action_bounds, is_plain, observation_layout
from uwcql.evaluator.rollout import Trajectory
from uwcql.protos.card import flatten_observation
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Floats
from uwcql.support.atomic_files import staged
from uwcql.trainer.data.dataset import check_finite, check_size, from_episodes
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.flat_arrays import with_holes
from uwcql.trainer.data.readers.hdf5 import read_array

logger = logging.getLogger(__name__)

HDF5_FILE = "main_data.hdf5"
# A Minari id, with or without a remote before it, as in hf://farama-minari/D4RL/door/human-v2.
DATASET_ID = re.compile(rf"((?P<remote>(hf|gcp)://\w[-.\w]*)/)?{NAMESPACE_RE}?{DATASET_NAME_RE}{VERSION_RE}")
# Wrappers that change neither observations, actions nor rewards.
_PASSIVE_WRAPPERS = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"}


def data_folder(folder: Path) -> Path | None:
    """The folder that holds `metadata.json`: `folder/data` or `folder` itself. None if neither does."""
    return next((path for path in (folder / "data", folder) if (path / "metadata.json").is_file()), None)


def read_minari(folder: Path) -> Log:
    metadata = MinariStorage.read_raw_metadata(folder)
    if "observation_space" not in metadata or "action_space" not in metadata:
        # Minari would find them by importing and calling whatever the metadata names.
        raise UwcqlError("its metadata.json lacks observation_space or action_space.")
    storage = MinariStorage.read(folder)
    observation_size, fields = observation_layout(storage.observation_space)
    low, high = action_bounds(storage.action_space)
    check_size(storage.total_steps * (observation_size + len(low)))

    episodes = [
        _episode_arrays(episode, fields, observation_size, len(low))
        for episode in _stored_episodes(storage)
        if len(episode["rewards"])
    ]
    if not episodes:
        raise UwcqlError("it has no steps.")
    dataset = from_episodes(
        str(metadata.get("dataset_id", folder.resolve().parent.name)),
        *zip(*episodes, strict=True),
        environment=_environment(metadata.get("eval_env_spec") or metadata.get("env_spec")),
        reference_returns=_references(metadata.get("ref_min_score"), metadata.get("ref_max_score")),
        observation_fields=tuple(fields),
        action_bounds=(low, high),
    )
    return Log(dataset, np.ones_like(dataset.terminals))


def _stored_episodes(storage: MinariStorage) -> Iterator[dict[str, Any]]:
    if storage.FORMAT != "hdf5":
        yield from storage.get_episodes(range(storage.total_episodes))
        return
    # Minari's own HDF5 reader follows references to other files, and spends most of its time on what we do not use.
    with h5py.File(storage.data_path / HDF5_FILE, "r") as file:
        for number in range(storage.total_episodes):
            episode = {
                key: read_array(file, f"episode_{number}/{key}") for key in ("actions", "rewards", "terminations")
            }
            observations = _read_entries(file, f"episode_{number}/observations", storage.observation_space)
            yield {"id": number, "observations": observations, **episode}


def _read_entries(file: h5py.File, name: str, space: gym.Space[Any]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _read_entries(file, f"{name}/{key}", part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [_read_entries(file, f"{name}/_index_{index}", part) for index, part in enumerate(space)]
    return read_array(file, name)


def _episode_arrays(
    episode: dict[str, Any], fields: list[ObservationField], observation_size: int, action_size: int
) -> list[Floats]:
    steps = len(episode["rewards"])
    shapes = {
        "observations": (steps + 1, observation_size),
        "actions": (steps, action_size),
        "rewards": (steps,),
        "terminations": (steps,),
    }
    arrays = []
    for key, shape in shapes.items():
        name = f"episode {episode['id']}'s {key}"
        rows = flatten_observation(episode[key], fields if key == "observations" else (), batch=True)
        if len(rows) != shape[0] or rows.size != math.prod(shape):
            raise UwcqlError(f"{name} has shape {rows.shape}, but its {steps} steps need {shape}.")
        arrays.append(
            check_finite(rows.reshape(shape), name) if key == "terminations" else with_holes(rows.reshape(shape))
        )
    return arrays


def _environment(spec_json: str | None) -> Environment:
    """The id, time limit and plain options of a recorded spec. Empty if those cannot rebuild the environment.

    The spec's entry points name code, and are never used.
    """
    if not spec_json:
        return Environment()
    spec = json.loads(spec_json)
    registered = gym.registry[spec["id"]].kwargs if spec["id"] in gym.registry else {}
    options = {
        name: value
        for name, value in (spec.get("kwargs") or {}).items()
        if name != "render_mode" and (name, value) not in registered.items()
    }
    wrappers = {wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()} - _PASSIVE_WRAPPERS
    if wrappers or not is_plain(options):
        logger.warning(
            "The dataset's %s has %s, which uwcql does not rebuild from a file. Register it and pass --env PACKAGE:ID.",
            spec["id"],
            f"the wrappers {sorted(wrappers)}" if wrappers else "options that could name files or code",
        )
        return Environment()
    return Environment(
        id=spec["id"],
        options_json=json.dumps(options) if options else "",
        max_episode_steps=spec.get("max_episode_steps"),
    )


def _references(random: float | None, expert: float | None) -> ReferenceReturns:
    return ReferenceReturns() if random is None or expert is None else ReferenceReturns(random=random, expert=expert)


def write_minari(
    folder: Path, dataset_id: str, env: Env, episodes: Iterable[Trajectory], policy: str, references: ReferenceReturns
) -> None:
    """Write a Minari dataset. Episodes are written as they come, so memory does not grow with their number."""
    metadata: dict[str, Any] = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    metadata["algorithm_name"] = policy
    if references.expert > references.random:
        metadata |= {"ref_min_score": references.random, "ref_max_score": references.expert}
    spec = env.spec
    if spec and callable(maker := spec.entry_point):  # JSON can hold only its name
        spec = dataclasses.replace(spec, entry_point=f"{maker.__module__}:{getattr(maker, '__qualname__', '')}")
    with staged(folder / "data") as path:
        storage = MinariStorage.new(path, env.observation_space, env.action_space, spec)
        lengths = []
        # Minari lets HDF5 do the writing, which crashes the process if the disk is full. A Python file raises OSError.
        with (path / HDF5_FILE).open("w+b") as stream, h5py.File(stream, "w", track_order=True) as file:
            for number, episode in enumerate(episodes):
                _write_episode(file.create_group(f"episode_{number}"), number, episode, env.observation_space)
                lengths.append(len(episode.rewards))
        sizes = {"total_episodes": len(lengths), "total_steps": sum(lengths), "dataset_size": storage.get_size()}
        storage.update_metadata(metadata | sizes)


def _write_episode(group: h5py.Group, number: int, episode: Trajectory, space: gym.Space[Any]) -> None:
    steps = len(episode.rewards)
    is_last = np.arange(steps) == steps - 1
    stacked: Any = create_empty_array(space, steps + 1)
    group.attrs.update(id=number, seed=episode.seed, total_steps=steps)
    arrays = {
        "observations": concatenate(space, episode.observations, stacked),
        "actions": np.array(episode.actions),
        "rewards": np.array(episode.rewards),
        "terminations": is_last & bool(episode.terminated),
        "truncations": is_last & bool(episode.truncated),
    }
    _write_entries(group, arrays)


def _write_entries(group: h5py.Group, entries: dict[str, Any] | tuple[Any, ...]) -> None:
    named = entries if isinstance(entries, dict) else {f"_index_{index}": part for index, part in enumerate(entries)}
    for name, entry in named.items():
        if isinstance(entry, dict | tuple):
            _write_entries(group.create_group(name), entry)
        else:
            group[name] = entry
