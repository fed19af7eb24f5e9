"""From what a user names to a dataset, and to the model card that describes it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uwcql.evaluator.environments import (
    action_bounds,
    check_fit,
    choose_environment,
    given_references,
    make_environment,
)
from uwcql.protos.card import default_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats
from uwcql.support import defaults
from uwcql.trainer.data.cleaning import cleaned
from uwcql.trainer.data.columns import TRUSTED, Columns, checked_columns
from uwcql.trainer.data.dataset import Dataset, check_size
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.joining import joined
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.policy_data import fitted, inherited_advice, named_after, policy_reading
from uwcql.trainer.data.readers.flat_arrays import check_continuous
from uwcql.trainer.data.readers.formats import read_format
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.reductions import extremes
from uwcql.trainer.data.remarks import Remarks
from uwcql.trainer.data.sources import OneSource, Source, errors_naming, label, labels, listed, locate

__all__ = ["IN_MEMORY", "Source", "describe", "load", "load_and_report", "load_dataset", "load_for_policy"]

logger = logging.getLogger(__name__)

IN_MEMORY = "arrays"


def load_dataset(
    source: Source = defaults.BUILTIN_DATASET,
    env_id: str | None = None,
    columns: Columns | None = None,
    reward: str | None = None,
    continuous: bool = False,
) -> Dataset:
    """Read a file, a Minari folder, a Minari id (downloaded if it is not here yet), a dict of arrays, or a data frame.

    A list of these is read as one. `columns` maps a table's own names, as in
    `{"obs": ["angle", "speed_*"], "reward": "profit"}`, and `reward` is a formula over the columns.
    Steps with a hole, or with a sentinel value such as -9999, are left out.
    """
    return load(source, Reading(env_id, checked_columns(columns or {}), reward, continuous))


def load_for_policy(
    source: Source,
    card: ModelCard,
    columns: Columns | None = None,
    reward: str | None = None,
    needs_rewards: bool = True,
) -> Dataset:
    """A dataset that fits the policy, read as `policy_reading` says. Check its `has_rewards`."""
    given = checked_columns(columns or {})
    reading = policy_reading(source, card, given, reward, needs_rewards)
    try:
        dataset = load(source, reading, card)
    except UwcqlError as error:
        raise UwcqlError(f"{error}{inherited_advice(str(error), reading, given, reward)}") from None
    return fitted(dataset, card, given)


def load(source: Source, reading: Reading, card: ModelCard | None = None) -> Dataset:
    dataset, notes = load_and_report(source, reading, card)
    for note in notes:
        logger.warning("%s", note)
    return dataset


def load_and_report(source: Source, reading: Reading, card: ModelCard | None = None) -> tuple[Dataset, list[str]]:
    """The dataset, and a sentence on each thing that was mended or left out.

    With a `card`, its formula may call columns that have no names by the policy's.
    """
    formula = None if reading.reward is None else Formula(reading.reward)
    if len(sources := listed(source)) > 1:
        log = _read_several(sources, reading, formula)
    else:
        log = _read(locate(sources[0]), label(source), reading)
    with errors_naming(label(source)):
        if not log.rows.observation_names and any(names for role, names in reading.columns.items() if role != TRUSTED):
            raise UwcqlError("it is not a table, so it has no columns to name. Leave them out.")
        if not reading.repairs:
            return log.transitions(), []
        if card and reading.reward == card.reward_formula:
            log = named_after(card, log)
        dataset, left_out = cleaned(log, formula, reading.columns.get(TRUSTED, []))
        return dataset, [*log.notes, *left_out]


def _read(place: OneSource, name: str, reading: Reading) -> Log:
    with errors_naming(name):
        log = read_format(place, IN_MEMORY, reading)
    return log.without_rewards() if reading.columns.get("reward") == [] and reading.reward is None else log


def _read_several(sources: Sequence[OneSource], reading: Reading, formula: Formula | None) -> Log:
    """Whatever needs many rows to be judged is judged after joining, since one file may be short."""
    logs: dict[str, Log] = {}
    remarks, notes, values = Remarks(), [], 0
    for name, place in zip(labels(sources), [*map(locate, sources)], strict=True):
        if name in logs:
            notes.append(f"{name} is named again, and counts only once")
            continue
        with remarks.about(name):
            logs[name] = _read(place, name, replace(reading, continuous=True))
        with errors_naming(label(sources)):
            check_size(values := values + logs[name].rows.observations.size + logs[name].rows.actions.size)
    remarks.tell()
    with errors_naming(label(sources)):
        log = joined(logs, formula, reading.env_id)
        if not reading.continuous:
            check_continuous(log.rows.actions)
    return replace(log, notes=(*dict.fromkeys(notes), *log.notes))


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


def _served_bounds(actions: Floats, declared: tuple[Floats, Floats] | None) -> tuple[Floats, Floats]:
    """The lowest and highest action to serve: the declared bounds where there are any, and else the data's extremes."""
    low, high = extremes(actions)
    if declared is None:
        return low, high
    if (low < declared[0]).any() or (high > declared[1]).any():
        outside = np.mean((actions < declared[0]) | (actions > declared[1]))
        logger.warning("%.2g%% of the action values lie outside the action bounds and are clipped.", 100 * outside)
    # Some environments write "unbounded" as the largest float32.
    is_set = np.abs(declared) < np.finfo(np.float32).max
    bounds = np.where(is_set, declared, np.clip((low, high), *declared))
    return bounds[0], bounds[1]
