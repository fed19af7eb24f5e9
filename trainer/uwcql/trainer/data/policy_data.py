"""Reading data as a policy's own data was read."""

import glob
from dataclasses import replace

from uwcql.protos.card import default_action_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.data.columns import TRUSTED, Columns, Given, checked_columns, matching, positions_of
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.joining import periods_agree, reordered
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.sources import Source, has_columns, listed


def policy_reading(
    source: Source,
    card: ModelCard,
    columns: Columns | None = None,
    reward: str | None = None,
    needs_rewards: bool = True,
) -> Reading:
    """How to read `source` as the policy's own data was read, with `columns` and `reward` over that.

    A reward column among `columns` replaces the card's formula. Unless rewards are needed, none are read.
    """
    given, trained = checked_columns(columns or {}), _trained_columns(source, card)
    if not needs_rewards:
        reward, given["reward"] = None, []
    if reward is None and "reward" not in given:
        return Reading(card.environment.id or None, trained | given, card.reward_formula or None, card.continuous)

    # The columns that the policy's rewards came from need not be there now.
    trained.pop("reward", None)
    if TRUSTED in trained:
        actions = card.action_names or default_action_names(card.action_size)
        inputs = Formula(reward).names if reward else given.get("reward", [])
        present = [*card.observation_names, *actions, *inputs]
        trained[TRUSTED] = [pattern for pattern in trained[TRUSTED] if matching(present, [pattern])]
    return Reading(card.environment.id or None, trained | given, reward, card.continuous)


def _trained_columns(source: Source, card: ModelCard) -> dict[str, list[str]]:
    """They name the card's columns one by one, since a pattern would take its order from the table."""
    trained = checked_columns({role: names.split("\n") for role, names in card.columns.items()})
    has_table = any(map(has_columns, listed(source)))
    if not (has_table and card.action_names):
        # Trust goes by name, so it carries over only between data that have no names of their own.
        return {} if card.action_names or has_table else trained
    exact = {"obs": card.observation_names, "action": card.action_names}
    return trained | {role: [*map(glob.escape, names)] for role, names in exact.items()}


def inherited_advice(error: str, reading: Reading, given: Given, reward: str | None) -> str:
    """Words to add to an error that is about a column which the user did not name, but the policy did."""
    for role in reading.columns.keys() - given.keys() - {"obs", "action", TRUSTED}:
        if any(f"no column {name!r}, for {role}" in error for name in reading.columns[role]):
            otherwise = "give --reward a formula" if role == "reward" else f"--column {role}= if there is none"
            return f" The policy's own data had it. Say --column {role}=NAME, or {otherwise}."
    if reading.reward and reward is None and "reward formula" in error:
        return f" The formula is the policy's, {reading.reward[:200]!r}. Give another with --reward."
    return ""


def named_after(card: ModelCard, log: Log) -> Log:
    """The log with the policy's names for its columns, if it has none of its own."""
    rows = log.rows
    if rows.observation_names or not card.action_names or _sizes(rows) != (card.observation_size, card.action_size):
        return log
    rows = replace(rows, observation_names=tuple(card.observation_names), action_names=tuple(card.action_names))
    return replace(log, rows=rows)


def fitted(dataset: Dataset, card: ModelCard, given: Given) -> Dataset:
    """The dataset with its columns in the policy's order. Raises if it does not suit the policy."""
    if (sizes := _sizes(dataset)) != (card.observation_size, card.action_size):
        raise UwcqlError(
            f"{dataset.name} has {sizes[0]} observations and {sizes[1]} actions, "
            f"but the policy has {card.observation_size} and {card.action_size}."
        )
    if not periods_agree(card.period, dataset):
        raise UwcqlError(
            f"{dataset.name} has a step every {dataset.period:g}, but the policy's data had one every {card.period:g}. "
            "Resample it or, if only the clock's unit differs, pass --column time= to do without the clock."
        )
    # Only a list of plain names sets an order. Any other is this data's own, and need not be the policy's.
    ordered = {role for role, names in given.items() if "*" not in "".join(names)}
    return reordered(
        dataset,
        None if "obs" in ordered else positions_of(card.observation_names, dataset.observation_names),
        None if "action" in ordered else positions_of(card.action_names, dataset.action_names),
    )


def _sizes(dataset: Dataset) -> tuple[int, int]:
    return dataset.observations.shape[1], dataset.actions.shape[1]
