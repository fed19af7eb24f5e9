"""The model card as JSON, and what it says about observations and scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format

from uwcql.protos.errors import PolicyError, UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Floats, as_floats

POLICY_FORMAT_VERSION = 2
METADATA_KEY = "uwcql.model_card"
# An actor alone has its card under another key, so that no release takes it for a policy file.
ACTOR_METADATA_KEY = "uwcql.actor_card"


def format_version(card: ModelCard) -> int:
    """The oldest format that describes this policy, so that older servers refuse only what they cannot run."""
    return POLICY_FORMAT_VERSION if card.history else 1


def card_to_dict(card: ModelCard) -> dict[str, Any]:
    return json_format.MessageToDict(card, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


def card_to_json(card: ModelCard) -> str:
    return json_format.MessageToJson(card, preserving_proto_field_name=True, sort_keys=True)


def card_from_json(text: str, source: object) -> ModelCard:
    try:
        card = json_format.Parse(text, ModelCard(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise UwcqlError(f"The model card of {source} is damaged: {first_line(error)}") from error
    if card.format_version > POLICY_FORMAT_VERSION:
        raise UwcqlError(
            f"{source} has format version {card.format_version}, and this uwcql reads up to "
            f"{POLICY_FORMAT_VERSION}. Upgrade uwcql."
        )
    return card


def dataset_return(card: ModelCard) -> float | None:
    """The data's mean return, to set beside an environment's. None if it had no rewards, or a formula's."""
    return None if card.dataset.lacks_rewards or card.reward_formula else card.dataset.mean_return


def normalized_score(episode_return: float | None, references: ReferenceReturns) -> float | None:
    """D4RL's scale: 0 for a random policy and 100 for an expert. None without references."""
    if episode_return is None or not references.expert > references.random:
        return None
    return 100 * (episode_return - references.random) / (references.expert - references.random)


def default_names(size: int, fields: Sequence[ObservationField]) -> list[str]:
    """What to call the dimensions of an observation whose columns have no names."""
    if not fields:
        return [f"obs_{index}" for index in range(size)]
    return [f"{'/'.join(field.path)}[{index}]" for field in fields for index in range(field.size)]


def default_action_names(size: int) -> list[str]:
    return [f"action_{index}" for index in range(size)]


def action_names(card: ModelCard) -> list[str]:
    return list(card.action_names) or default_action_names(card.action_size)


def dict_entries(card: ModelCard) -> Sequence[ObservationField]:
    """What an observation holds if it is given as a dict: the entries of its Dict space, or else its named columns."""
    return card.observation_fields or [ObservationField(path=[name], size=1) for name in card.observation_names]


def flatten_observation(observation: Any, fields: Sequence[ObservationField], batch: bool = False) -> Floats:
    """Make one row of an observation, joining the entries of a Dict or Tuple in the order that a model card lists.

    With `batch`, each array has a first axis of rows, which is kept.
    """
    if fields:
        return np.concatenate([_entry(observation, field, batch) for field in fields], axis=-1)
    return _flat(observation, "observation", batch)


def _flat(values: Any, name: str, batch: bool) -> Floats:
    array = as_floats(values, name)
    return array.reshape(len(array), -1) if batch else array.ravel()


def _entry(observation: Any, field: ObservationField, batch: bool) -> Floats:
    name = "/".join(field.path)
    try:
        for key in field.path:
            observation = observation[key if isinstance(observation, Mapping) else int(key)]
    except (LookupError, TypeError, ValueError):
        raise PolicyError(f"The observation has no entry {name!r}.") from None
    entry = _flat(observation, f"observation entry {name!r}", batch)
    if entry.shape[-1] != field.size:
        raise PolicyError(f"The observation entry {name!r} has {entry.shape[-1]} values, not {field.size}.")
    return entry
