"""From what a user names to a dataset, and to the model card that describes it."""

import logging
from pathlib import Path

import h5py
import numpy as np

from uwcql.evaluator.environments import action_bounds, check_fit, choose_environment, make_environment
from uwcql.protos import defaults
from uwcql.protos.card import default_names
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats
from uwcql.trainer.data import minari_folder
from uwcql.trainer.data.collecting import builtin_dataset
from uwcql.trainer.data.d4rl_file import read_d4rl
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.recordings import recorded_files

logger = logging.getLogger(__name__)


def load_dataset(source: str | Path = defaults.BUILTIN_DATASET, env_id: str | None = None) -> Dataset:
    """Read a D4RL HDF5 file, a Minari folder, or a Minari id, which is downloaded if it is not here yet."""
    path = _locate(str(source))
    try:
        if path.is_file() and h5py.is_hdf5(path):
            return read_d4rl(path, env_id)
        if folder := minari_folder.data_folder(path):
            return minari_folder.read_minari(folder)
        if path.is_file():
            raise UwcqlError("it is not an HDF5 file. uwcql reads D4RL files and Minari datasets.")
        if recorded_files(path):
            raise UwcqlError("it holds recorded episodes, which have no rewards. They serve `uwcql calibrate`.")
        raise UwcqlError("it has no data/metadata.json, so it is not a Minari dataset.")
    except UwcqlError as error:
        raise UwcqlError(f"Cannot use {source}: {error}") from None
    except Exception as error:  # on damaged files, Minari, h5py and Arrow raise errors of every kind
        raise UwcqlError(f"Cannot read {source}, which may be damaged or cut short: {first_line(error)}") from error


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.name in (minari_folder.HDF5_FILE, "metadata.json") and minari_folder.data_folder(path.parent):
        return path.parent
    if path.exists():
        return path
    if source == defaults.BUILTIN_DATASET:
        return builtin_dataset()
    if not minari_folder.DATASET_ID.fullmatch(source):
        raise UwcqlError(
            f"There is no file or folder {source}, and it is not a Minari id like mujoco/hopper/medium-v0."
        )
    if not minari_folder.data_folder(minari_folder.local_folder(source)):
        minari_folder.download(source)
    return minari_folder.local_folder(source)


def describe(dataset: Dataset, env_id: str | None = None) -> ModelCard:
    """The part of a model card that follows from the data and its environment.

    An environment that the user named must exist and fit. One that the data names is optional.
    """
    environment, references = choose_environment(env_id, dataset.environment, dataset.reference_returns)
    card = ModelCard(
        observation_size=dataset.observations.shape[1],
        action_size=dataset.actions.shape[1],
        observation_fields=dataset.observation_fields,
        observation_names=default_names(dataset.observations.shape[1], dataset.observation_fields),
        environment=environment,
        reference_returns=references,
        dataset=dataset.summary(),
    )
    bounds = dataset.action_bounds
    if environment.id:
        try:
            with make_environment(environment) as env:
                check_fit(env, card, "this dataset")
                bounds = action_bounds(env.action_space)
        except UwcqlError as error:
            if env_id:
                raise
            logger.warning("%s Going on without an environment.", error)
    low, high = _served_bounds(dataset.actions, bounds)
    card.action_low.extend(low.tolist())
    card.action_high.extend(high.tolist())
    return card


def check_sizes(dataset: Dataset, card: ModelCard) -> None:
    """Raise unless a policy can be run on this data."""
    sizes = dataset.observations.shape[1], dataset.actions.shape[1]
    if sizes != (card.observation_size, card.action_size):
        raise UwcqlError(
            f"{dataset.name} has {sizes[0]} observations and {sizes[1]} actions, "
            f"but the policy has {card.observation_size} and {card.action_size}."
        )


def _served_bounds(actions: Floats, declared: tuple[Floats, Floats] | None) -> tuple[Floats, Floats]:
    """The declared bounds where there are any, and the data's extremes elsewhere."""
    low, high = actions.min(axis=0), actions.max(axis=0)
    if declared is None:
        return low, high
    if (low < declared[0]).any() or (high > declared[1]).any():
        outside = np.mean((actions < declared[0]) | (actions > declared[1]))
        logger.warning("%.2g%% of the action values lie outside the action bounds and are clipped.", 100 * outside)
    # Some environments write "unbounded" as the largest float32.
    is_set = np.abs(declared) < np.finfo(np.float32).max
    bounds = np.where(is_set, declared, np.clip((low, high), *declared))
    return bounds[0], bounds[1]
