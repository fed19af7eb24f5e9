"""From what a user names to a dataset, and to the model card that describes it."""

import glob
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from uwcql.evaluator.environments import (
    action_bounds,
    check_fit,
    choose_environment,
    given_references,
    make_environment,
)
from uwcql.protos.card import default_names
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats
from uwcql.support import defaults
from uwcql.support.out_of_memory import out_of_memory_cause
from uwcql.trainer.data.cleaning import cleaned
from uwcql.trainer.data.collecting import builtin_dataset
from uwcql.trainer.data.columns import TRUSTED, Columns, checked_columns, positions_of
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers import minari_folder, minari_ids, tables
from uwcql.trainer.data.readers.formats import read_format
from uwcql.trainer.data.reading import Reading

logger = logging.getLogger(__name__)

# A path or an id, arrays by name, or a pandas, Polars or Arrow table.
Source = str | Path | Mapping[str, Any] | tables.Frame
IN_MEMORY = "arrays"


def load_dataset(
    source: Source = defaults.BUILTIN_DATASET,
    env_id: str | None = None,
    columns: Columns | None = None,
    reward: str | None = None,
    continuous: bool = False,
) -> Dataset:
    """Read a file, a Minari folder, a Minari id (downloaded if it is not here yet), a dict of arrays, or a data frame.

    `columns` maps a table's own names, as in `{"obs": ["angle", "speed_*"], "reward": "profit"}`.
    Steps with a sentinel value, such as -9999, are left out.
    """
    return load(source, Reading(env_id, checked_columns(columns or {}), reward, continuous))


def load(source: Source, reading: Reading) -> Dataset:
    dataset, notes = load_and_report(source, reading)
    for note in notes:
        logger.warning("%s", note)
    return dataset


def load_and_report(source: Source, reading: Reading) -> tuple[Dataset, list[str]]:
    """The dataset, and a sentence on each thing that was mended or left out."""
    formula = None if reading.reward is None else Formula(reading.reward)
    place = _locate(source)
    with _reading(source):
        log = _read(place, reading)
        if not reading.repairs:
            return log.transitions(), []
        dataset, left_out = cleaned(log, formula, reading.columns.get(TRUSTED, []))
        return dataset, [*log.notes, *left_out]


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    name = source if isinstance(source, str | Path) else "the data"
    try:
        yield
    except UwcqlError as error:
        raise UwcqlError(f"Cannot use {name}: {error}") from None
    except Exception as error:  # on damaged files, Minari, h5py and Arrow raise errors of every kind
        if out_of_memory_cause(error):
            raise MemoryError(f"Cannot read {name}: {first_line(error)}") from error
        raise UwcqlError(f"Cannot read {name}, which may be damaged or cut short: {first_line(error)}") from error


def _read(place: Any, reading: Reading) -> Log:
    log = read_format(place, IN_MEMORY, reading)
    if reading.columns.keys() - {TRUSTED} and not log.rows.observation_names:
        raise UwcqlError("it is not a table, so it has no columns to name. Leave them out.")
    return log


def _locate(source: Source) -> Source:
    """The file or folder that a name stands for, collected or downloaded if need be. Data in memory is left as is."""
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    if path.name in (minari_folder.HDF5_FILE, "metadata.json") and minari_folder.data_folder(path.parent):
        return path.parent
    if path.exists():
        return path
    name = str(source).rstrip("/")
    folder = minari_ids.local_folder(name)
    if minari_folder.data_folder(folder):  # Minari opens any name that it has here, even one with no version
        return folder
    if name == defaults.BUILTIN_DATASET:
        return builtin_dataset()
    if not minari_folder.DATASET_ID.fullmatch(name):
        raise UwcqlError(
            f"There is no file or folder {source}, and it is not a Minari id like mujoco/hopper/medium-v0."
        )
    minari_ids.download(name)
    return folder


def describe(dataset: Dataset, env_id: str | None = None, references: tuple[float, float] | None = None) -> ModelCard:
    """The part of a model card that follows from the data and its environment.

    An environment that the user named must exist and fit. One that the data names is optional.
    """
    environment, known = choose_environment(env_id, dataset.environment, dataset.reference_returns)
    card = ModelCard(
        observation_size=dataset.observations.shape[1],
        action_size=dataset.actions.shape[1],
        observation_fields=dataset.observation_fields,
        action_names=dataset.action_names,
        observation_names=dataset.observation_names
        or default_names(dataset.observations.shape[1], dataset.observation_fields),
        environment=environment,
        reference_returns=given_references(references) or known,
        dataset=dataset.summary(),
        period=dataset.period,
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


def load_for_policy(source: Source, card: ModelCard, columns: Columns | None = None) -> Dataset:
    """A dataset that fits the policy. A table is read by the policy's own column names, unless `columns` differ."""
    dataset = load_dataset(source, card.environment.id or None, policy_columns(source, card, columns))
    sizes = dataset.observations.shape[1], dataset.actions.shape[1]
    if sizes != (card.observation_size, card.action_size):
        raise UwcqlError(
            f"{dataset.name} has {sizes[0]} observations and {sizes[1]} actions, "
            f"but the policy has {card.observation_size} and {card.action_size}."
        )
    patterned = {role for role, names in checked_columns(columns or {}).items() if "*" in "".join(names)}
    # A pattern gives this table's order, which need not be that of the table that the policy learned from.
    if "obs" in patterned and (order := positions_of(card.observation_names, dataset.observation_names)):
        dataset = replace(
            dataset,
            observations=dataset.observations.take(order, axis=1),
            next_observations=dataset.next_observations.take(order, axis=1),
            observation_names=tuple(card.observation_names),
        )
    if "action" in patterned and (order := positions_of(card.action_names, dataset.action_names)):
        dataset = replace(dataset, actions=dataset.actions.take(order, axis=1), action_names=tuple(card.action_names))
    return dataset


def policy_columns(source: Source, card: ModelCard, columns: Columns | None = None) -> Columns | None:
    """The `columns` that read `source` as the policy's own data was read, with the given ones over them.

    They name the card's columns one by one, since a pattern would take its order from the table.
    """
    trained = {role: names.split("\n") for role, names in card.columns.items()}
    if not (tables.is_table(source) and card.action_names):
        # Trust goes by name, so it carries over only between data that have no names of their own.
        return columns if card.action_names or tables.is_table(source) else trained | checked_columns(columns or {})
    exact = {"obs": card.observation_names, "action": card.action_names}
    return (
        trained | {role: [*map(glob.escape, names)] for role, names in exact.items()} | checked_columns(columns or {})
    )


def _served_bounds(actions: Floats, declared: tuple[Floats, Floats] | None) -> tuple[Floats, Floats]:
    """The lowest and highest action to serve: the declared bounds where there are any, and else the data's extremes."""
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
