"""Minari datasets: finding, downloading, reading and writing them."""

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
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path
from minari.storage.remotes import get_cloud_storage

from uwcql.evaluator.environments import Env, action_bounds, is_plain, observation_layout
from uwcql.evaluator.rollout import Trajectory
from uwcql.protos.card import flatten_observation
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.files import staged
from uwcql.protos.policy_pb2 import Environment, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Floats
from uwcql.trainer.data.dataset import Dataset, check_finite, check_size, from_episodes
from uwcql.trainer.data.hdf5 import read_array

logger = logging.getLogger(__name__)

HDF5_FILE = "main_data.hdf5"
DATASET_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")
# Wrappers that change neither observations, actions nor rewards.
_PASSIVE_WRAPPERS = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"}


def data_folder(folder: Path) -> Path | None:
    """The folder with `metadata.json`, given it or the dataset's folder above it."""
    return next((path for path in (folder / "data", folder) if (path / "metadata.json").is_file()), None)


def local_folder(dataset_id: str) -> Path:
    """Where Minari keeps a dataset: under $MINARI_DATASETS_PATH, or else ~/.minari/datasets."""
    return Path(get_dataset_path(dataset_id))


def download(dataset_id: str) -> None:
    logger.info("Downloading %s", dataset_id)
    try:
        # Minari's own function writes in place, so a broken download would later pass for the dataset.
        with staged(local_folder(dataset_id)) as destination:
            root = destination.with_name("download")
            get_cloud_storage().download_dataset(dataset_id, root)
            if not data_folder(root / dataset_id):
                raise LookupError("the remote has no such dataset; `minari list remote` shows what it has")
            (root / dataset_id).rename(destination)
    except Exception as error:  # Minari passes on whatever its remote's library raises
        raise UwcqlError(
            f"{dataset_id} is not a file, a folder or a local Minari dataset, and downloading it failed: "
            f"{first_line(error)}"
        ) from error


def read_minari(folder: Path) -> Dataset:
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
    return from_episodes(
        str(metadata.get("dataset_id", folder.resolve().parent.name)),
        *zip(*episodes, strict=True),
        environment=_environment(metadata.get("eval_env_spec") or metadata.get("env_spec")),
        reference_returns=_references(metadata.get("ref_min_score"), metadata.get("ref_max_score")),
        observation_fields=tuple(fields),
        action_bounds=(low, high),
    )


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
        arrays.append(check_finite(rows.reshape(shape), name))
    return arrays


def _environment(spec_json: str | None) -> Environment:
    """Keep the id and plain options. The spec's entry points name code, and are never used."""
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
    """Episodes are written as they come, so memory does not grow with their number."""

    def buffers() -> Iterator[EpisodeBuffer]:
        for episode in episodes:
            steps = len(episode.rewards)
            is_last = np.arange(steps) == steps - 1
            stacked: Any = create_empty_array(env.observation_space, steps + 1)
            yield EpisodeBuffer(
                seed=episode.seed,
                observations=concatenate(env.observation_space, episode.observations, stacked),
                actions=np.array(episode.actions),
                rewards=np.array(episode.rewards),
                terminations=is_last & bool(episode.terminated),
                truncations=is_last & bool(episode.truncated),
            )

    metadata: dict[str, Any] = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    metadata["algorithm_name"] = policy
    if references.expert > references.random:
        metadata |= {"ref_min_score": references.random, "ref_max_score": references.expert}
    spec = env.spec
    if spec and callable(maker := spec.entry_point):  # JSON can hold only its name
        spec = dataclasses.replace(spec, entry_point=f"{maker.__module__}:{getattr(maker, '__qualname__', '')}")
    with staged(folder / "data") as path:
        storage = MinariStorage.new(path, env.observation_space, env.action_space, spec)
        storage.update_metadata(metadata)
        storage.update_episodes(buffers())
