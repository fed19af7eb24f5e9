"""Collecting a policy's episodes into a Minari dataset. The built-in dataset is made this way too."""

import logging
import math
from contextlib import ExitStack, suppress
from importlib import resources
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from uwcql.client import Policy
from uwcql.evaluator.environments import (
    continuous_actions,
    import_environment,
    known_references,
    make_environment,
)
from uwcql.evaluator.evaluation import check_episodes, environment_for, open_policy
from uwcql.evaluator.rollout import ChooseActions, roll_out
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import Environment, ReferenceReturns
from uwcql.protos.tensors import Floats
from uwcql.support import defaults
from uwcql.support.atomic_files import STAGING_PREFIX, clear_leftovers, is_free
from uwcql.trainer.data.readers.minari_folder import data_folder, write_minari
from uwcql.trainer.data.readers.minari_ids import id_of, local_folder, register_namespaces

logger = logging.getLogger(__name__)

RANDOM = "random"
BUILTIN_ENVIRONMENT = "HalfCheetah-v5"
BUILTIN_EPISODES = 200


def collect(
    policy: str | Path = defaults.POLICY_FILE,
    out: str | Path = defaults.COLLECTED_DATASET,
    env: str | None = None,
    episodes: int = defaults.COLLECTED_EPISODES,
    noise: float = defaults.ACTION_NOISE,
    seed: int = defaults.SEED,
) -> Path:
    """Roll out a policy file, a server or "random", and write the episodes to the folder `out`.

    `noise` is the deviation of Gaussian noise on the actions, as a share of half their range.
    """
    folder = Path(out)
    check_episodes(episodes, seed)
    if not 0 <= noise < math.inf:
        raise UwcqlError(f"The noise must be 0 or more, not {noise}.")
    if not is_free(folder):
        raise UwcqlError(f"{folder} already exists. Choose another --out, or delete it first.")
    for neighbour in {path.parent for path in folder.absolute().parent.glob(f"*/{STAGING_PREFIX}*")}:
        clear_leftovers(neighbour)  # left by a killed collection, whose --out may never be used again
    rng = np.random.default_rng(seed)

    with ExitStack() as stack:
        if str(policy).lower() == RANDOM:
            if not env:
                raise UwcqlError("Random actions need an environment. Name one with --env.")
            environment = Environment(id=import_environment(env))
            references = known_references(environment.id)
            choose = _random_policy(environment, rng)
        else:
            opened = stack.enter_context(open_policy(policy))
            environment, references = environment_for(opened.card, env)
            choose = _noisy_policy(opened, noise, rng, stack)
        _record(folder, id_of(folder), environment, references, choose, Path(policy).name, episodes, rng)
    return folder


def builtin_dataset() -> Path:
    """The built-in dataset's folder. The first call collects it, with the behaviour policy in this package."""
    folder = local_folder(defaults.BUILTIN_DATASET)
    with FileLock(folder / ".lock"):
        if not data_folder(folder):
            logger.info("Collecting the built-in dataset into %s (first use only)", folder)
            rng = np.random.default_rng(0)
            environment, references = Environment(id=BUILTIN_ENVIRONMENT), known_references(BUILTIN_ENVIRONMENT)
            choose = _behaviour_policy(rng)
            _record(folder, defaults.BUILTIN_DATASET, environment, references, choose, "SAC", BUILTIN_EPISODES, rng)
    return folder


def _behaviour_policy(rng: np.random.Generator) -> ChooseActions:
    """The stochastic SAC actor that scripts/train_behaviour_policy.py trained."""
    with (resources.files(__package__) / "halfcheetah_medium.npz").open("rb") as file:
        weights = {name: array.astype(np.float32) for name, array in np.load(file).items()}

    def layer(name: str, inputs: Floats) -> Floats:
        outputs: Floats = inputs @ weights[f"{name}_weight"] + weights[f"{name}_bias"]
        return outputs

    def choose(observations: Floats, _: list[int]) -> Floats:
        hidden = layer("second", layer("first", observations).clip(min=0)).clip(min=0)
        deviation = np.exp(layer("log_std", hidden).clip(-20, 2))
        return np.tanh(rng.normal(layer("mean", hidden), deviation)).astype(np.float32)

    return choose


def _random_policy(environment: Environment, rng: np.random.Generator) -> ChooseActions:
    with make_environment(environment) as env:
        space = continuous_actions(env.action_space)
    if not space.is_bounded():
        raise UwcqlError(f"Random actions need bounds, and the actions of {environment.id} are {space}.")
    return lambda _, lanes: rng.uniform(space.low, space.high, (len(lanes), *space.shape)).astype(np.float32)


def _noisy_policy(policy: Policy, noise: float, rng: np.random.Generator, stack: ExitStack) -> ChooseActions:
    """The policy's actions plus Gaussian noise.

    Unless it has a history, it makes single calls and opens no episode, which an alarm's fallback action could spoil.
    """
    bounds = np.array([policy.card.action_low, policy.card.action_high], np.float32)
    deviation = noise * (bounds[1] - bounds[0]) / 2

    def noisy(actions: Floats) -> Floats:
        shaken: Floats = actions + deviation * rng.standard_normal(actions.shape, dtype=np.float32)
        return shaken

    if not policy.card.history:
        return lambda observations, _: noisy(policy.act(observations).action)
    episode, applied = stack.enter_context(policy.episode()), dict[int, Floats]()

    def choose(observations: Floats, lanes: list[int]) -> Floats:
        if lanes[0] not in applied:  # episodes start together, once all earlier ones are over
            episode.reset()
            applied.clear()
        step = episode.act(observations, lanes, [applied[lane] for lane in lanes] if applied else None)
        if np.any(step.fallback):
            raise UwcqlError("The server's fallback action took over. Collect from the policy file instead.")
        actions = noisy(step.action).clip(*bounds)
        applied.update(zip(lanes, actions, strict=True))
        return actions

    return choose


def _record(
    folder: Path,
    dataset_id: str,
    environment: Environment,
    references: ReferenceReturns,
    choose: ChooseActions,
    policy_name: str,
    episodes: int,
    rng: np.random.Generator,
) -> None:
    """Roll out the episodes and write them to `folder`. A failure leaves none of the folders that it made."""
    # These seeds are far from evaluation's small ones, so that no policy is scored on a start that it was trained on.
    seeds = rng.integers(2**32, 2**62, episodes).tolist()
    trajectories = tqdm(roll_out(environment, seeds, choose), "collect", episodes, unit="episode", disable=None)
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with make_environment(environment) as env:
            write_minari(folder, dataset_id, env, trajectories, policy_name, references)
    except OSError as error:
        raise UwcqlError(f"Cannot write {folder}: {error.strerror or first_line(error)}. Nothing was kept.") from error
    finally:
        with suppress(OSError):  # only empty folders can be removed
            for path in new_folders:
                path.rmdir()
    register_namespaces(folder)
