"""The model card as JSON, and what it says about observations and scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format

from uwcql.protos.errors import PolicyError, UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Floats, as_floats

POLICY_FORMAT_VERSION = 1
METADATA_KEY = "uwcql.model_card"


def card_to_dict(card: ModelCard) -> dict[str, Any]:
    return json_format.MessageToDict(card, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


def card_to_json(card: ModelCard) -> str:
    return json_format.MessageToJson(card, preserving_proto_field_name=True)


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


def normalized_score(episode_return: float, references: ReferenceReturns) -> float | None:
    """D4RL's scale: 0 for a random policy and 100 for an expert. None without references."""
    if not references.expert > references.random:
        return None
    return 100 * (episode_return - references.random) / (references.expert - references.random)


def flatten_observation(observation: Any, fields: Sequence[ObservationField], rows: int | None = None) -> Floats:
    """Join a Dict or Tuple observation into one row, or into `rows` rows, in the order that a model card lists."""
    shape = (-1,) if rows is None else (rows, -1)
    if not fields:
        return as_floats(observation, "observation").reshape(shape)
    return np.concatenate([_entry(observation, field).reshape(shape) for field in fields], axis=-1)


def _entry(observation: Any, field: ObservationField) -> Floats:
    name = "/".join(field.path)
    try:
        for key in field.path:
            observation = observation[key if isinstance(observation, Mapping) else int(key)]
    except (LookupError, TypeError, ValueError):
        raise PolicyError(f"The observation has no entry {name!r}.") from None
    return as_floats(observation, f"observation entry {name!r}")
