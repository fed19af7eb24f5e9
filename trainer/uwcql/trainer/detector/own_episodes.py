"""Healthy episodes from a simulator, for a policy that has one."""

import copy
import itertools
import math
import statistics
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from uwcql.evaluator.rollout import MAX_LANES, ChooseActions, Trajectory, roll_out
from uwcql.protos.card import flatten_observation
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.trainer.data.dataset import Dataset, from_episodes

# How many of the policy's own steps the dynamics model is fitted on, as a share of `calibration_steps`.
FITTED_SHARE = 0.5
# A robot passes through its opening once an episode, so short extra episodes show the models more of it.
OPENING_SHARE, OPENING_STEPS = 0.15, 100
# The rollouts' seeds start here, clear of those of `uwcql evaluate`, training's evaluations and `uwcql collect`.
FIRST_SEED = 2**31


class OwnEpisodes:
    """A policy's rollouts in its card's environment, each with a seed of its own."""

    def __init__(self, card: ModelCard, new_chooser: Callable[[], ChooseActions]) -> None:
        self._card, self._new_chooser = card, new_chooser
        self._seeds = itertools.count(FIRST_SEED)
        self._usual_length = card.dataset.transitions / card.dataset.episodes

    def to_fit_on(self, calibration_steps: int) -> Dataset:
        """Whole episodes and short extra ones, for the dynamics model."""
        whole = self._run(self._card.environment, FITTED_SHARE * calibration_steps, self._usual_length)
        self._usual_length = statistics.fmean(len(episode.rewards) for episode in whole)
        opening = copy.copy(self._card.environment)
        opening.max_episode_steps = min(OPENING_STEPS, math.ceil(self._usual_length))
        return _as_dataset(
            whole + self._run(opening, OPENING_SHARE * calibration_steps, opening.max_episode_steps), self._card
        )

    def to_calibrate_on(self, calibration_steps: int) -> Dataset:
        return _as_dataset(self._run(self._card.environment, calibration_steps, self._usual_length), self._card)

    def _run(self, environment: Environment, steps: float, guessed_length: float) -> list[Trajectory]:
        """Run whole episodes until there are about `steps` steps. The first few show how many that takes."""
        episodes: list[Trajectory] = []
        done, count = 0, min(math.ceil(steps / guessed_length), MAX_LANES // 2)
        with tqdm(None, "rollouts", int(steps), unit="step", disable=None, leave=False) as bar:
            while count > 0:
                for episode in roll_out(environment, [*itertools.islice(self._seeds, count)], self._new_chooser()):
                    episodes.append(episode)
                    done += len(episode.rewards)
                    bar.update(len(episode.rewards))
                count = round((steps - done) * len(episodes) / done)
        return episodes


def _as_dataset(episodes: list[Trajectory], card: ModelCard) -> Dataset:
    def flat(episode: Trajectory) -> np.ndarray:
        if card.observation_fields:
            return np.array([flatten_observation(each, card.observation_fields) for each in episode.observations])
        return flatten_observation(episode.observations, (), batch=True)

    return from_episodes(
        "rollouts",
        [flat(episode) for episode in episodes],
        [np.array(episode.actions, np.float32).reshape(len(episode.actions), -1) for episode in episodes],
        [np.array(episode.rewards, np.float32) for episode in episodes],
        [(np.arange(len(episode.rewards)) == len(episode.rewards) - 1) & episode.terminated for episode in episodes],
    )
