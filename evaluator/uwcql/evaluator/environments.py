"""Making Gymnasium environments from descriptions that came out of data files, and checking that they fit."""

import importlib
import json
import logging
import math
import re
import warnings
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import Environment, ModelCard, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Floats
from uwcql.support.out_of_memory import raise_if_out_of_memory

logger = logging.getLogger(__name__)

Env = gym.Env[Any, Any]

# For environments registered without a time limit, whose episodes might never end.
FALLBACK_EPISODE_STEPS = 10_000
# D4RL's random and expert returns (Fu et al., 2020).
D4RL_REFERENCES = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}
# The text that a recorded option may have: words, or the name of a model that ships with Gymnasium.
# A path or a module never matches.
_PLAIN_TEXT = re.compile(r"[\w -]*|[\w-]*\.xml")


def task_name(env_id: str) -> str:
    """The id without its version: `Hopper` for `Hopper-v4`."""
    return re.sub(r"-v\d+$", "", env_id)


def known_references(env_id: str) -> ReferenceReturns:
    """D4RL's reference returns for this task, or two zeros if it has none."""
    random, expert = D4RL_REFERENCES.get(task_name(env_id), (0.0, 0.0))
    return ReferenceReturns(random=random, expert=expert)


def given_references(references: tuple[float, float] | None) -> ReferenceReturns | None:
    """The user's (random, expert) returns as a message, checked to be finite and in that order."""
    if references is None:
        return None
    random, expert = references
    if not -math.inf < random < expert < math.inf:
        raise UwcqlError(
            f"The reference returns are a random policy's and then an expert's higher one, not {random} and {expert}."
        )
    return ReferenceReturns(random=random, expert=expert)


def import_environment(name: str) -> str:
    """Return the id in `ID` or `module:ID`, importing the module that registers it.

    Only for a name that the user typed: a name from a file must never cause an import.
    """
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise UwcqlError(
                f"Cannot import {module!r}: {error}. Install it, or add its folder to PYTHONPATH."
            ) from None
    return env_id


def choose_environment(
    env_id: str | None, recorded: Environment, references: ReferenceReturns
) -> tuple[Environment, ReferenceReturns]:
    """The environment that the user named, or else the recorded one, with reference returns that apply to it."""
    environment = recorded if env_id in (None, recorded.id) else Environment(id=env_id)
    same_task = not recorded.id or task_name(environment.id) == task_name(recorded.id)
    if same_task and references.expert > references.random:
        return environment, references
    return environment, known_references(environment.id)


def make_environment(environment: Environment, **own_options: Any) -> Env:
    """Make the environment, with a time limit. `own_options` are the caller's, and override the recorded ones.

    Only registered ids and plain recorded options are accepted, so a file cannot name code to run or a path to open.
    """
    try:
        spec = gym.spec(environment.id)
    except gym.error.Error as error:
        raise UwcqlError(
            f"The environment {environment.id!r} is not available: {first_line(error)} "
            "If another package registers it, pass --env PACKAGE:ID."
        ) from None
    # Otherwise MuJoCo prints its warnings and writes MUJOCO_LOG.TXT into the working directory.
    mujoco.set_mju_user_warning(logger.debug)
    try:
        options = json.loads(environment.options_json or "{}")
        if not is_plain(options):
            raise ValueError(f"its recorded options {options} could name a file or code")
        limit = environment.max_episode_steps or spec.max_episode_steps or FALLBACK_EPISODE_STEPS
        with warnings.catch_warnings(action="ignore"):  # D4RL data needs v4, which Gymnasium calls out of date
            return gym.make(spec.id, max_episode_steps=limit, disable_env_checker=True, **options | own_options)
    except Exception as error:  # an environment's constructor can raise anything
        raise_if_out_of_memory(error)
        raise UwcqlError(f"Cannot make the environment {environment.id}: {first_line(error)}") from error


def is_plain(value: Any) -> bool:
    """Whether JSON data holds only numbers and plain words."""
    if isinstance(value, list | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str) or bool(_PLAIN_TEXT.fullmatch(value))


def observation_layout(space: spaces.Space[Any]) -> tuple[int, list[ObservationField]]:
    """The size of a flattened observation, and its entries, which a plain Box does not have."""
    fields = _fields(space, [])
    return sum(field.size for field in fields), [field for field in fields if field.path]


def _fields(space: spaces.Space[Any], path: list[str]) -> list[ObservationField]:
    # Sorted, because Minari's storage formats disagree about the order of a Dict.
    if isinstance(space, spaces.Dict):
        return [field for key in sorted(space.spaces) for field in _fields(space[key], [*path, key])]
    if isinstance(space, spaces.Tuple):
        return [field for index, part in enumerate(space) for field in _fields(part, [*path, str(index)])]
    what = f"observation entry {'/'.join(path)!r}" if path else "observation"
    if not isinstance(space, spaces.Box):
        raise UwcqlError(f"The {what} is {type(space).__name__}; uwcql needs arrays of numbers (Box).")
    if len(space.shape) > 1 and space.dtype == "uint8":
        raise UwcqlError(f"The {what} is an image, of shape {space.shape}; uwcql needs state vectors.")
    return [ObservationField(path=path, size=space.low.size)]


def continuous_actions(space: spaces.Space[Any]) -> spaces.Box:
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        raise UwcqlError(f"The actions are {space}; uwcql needs continuous ones (a Box of floats).")
    return space


def action_bounds(space: spaces.Space[Any]) -> tuple[Floats, Floats]:
    box = continuous_actions(space)
    return box.low.astype(np.float32).ravel(), box.high.astype(np.float32).ravel()


def check_fit(env: Env, card: ModelCard, subject: str) -> None:
    """Raise unless `env` has the observations and actions that `subject`, described by `card`, has."""
    env_id = env.spec.id if env.spec else "The environment"
    try:
        observation_size, fields = observation_layout(env.observation_space)
        action_size = continuous_actions(env.action_space).low.size
    except UwcqlError as error:
        raise UwcqlError(f"{env_id} does not fit {subject}. {error}") from None
    if (observation_size, action_size) != (card.observation_size, card.action_size):
        raise UwcqlError(
            f"{env_id} does not fit {subject}: it has {observation_size} observations and {action_size} actions, "
            f"not {card.observation_size} and {card.action_size}. Name the right one with --env."
        )
    if fields != list(card.observation_fields):
        given, wanted = (["/".join(field.path) for field in side] for side in (fields, card.observation_fields))
        raise UwcqlError(f"{env_id} does not fit {subject}: its observation has the entries {given}, not {wanted}.")
