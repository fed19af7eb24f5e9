"""Where healthy episodes come from: the policy's own rollouts, or a part of the dataset that is kept from training."""

import copy
import itertools
import math
import statistics

import numpy as np
from tqdm import tqdm

from uwcql.evaluator.rollout import MAX_LANES, ChooseActions, Trajectory, roll_out
from uwcql.protos.card import flatten_observation
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import Dataset, from_episodes

HELD_OUT_SHARE, MAX_HELD_OUT_STEPS = 0.1, 50_000
# Own steps to fit the dynamics on, for each step that calibrates.
FITTED_SHARE = 0.5
# A robot passes through its opening once an episode, so short extra episodes show the models more of it.
OPENING_SHARE, OPENING_STEPS = 0.15, 100
# Apart from the seeds of `uwcql evaluate`, of training's own evaluations and of `uwcql collect`.
FIRST_SEED = 2**31


def choose_episodes(dataset: Dataset, steps: float, seed: int) -> Flags:
    """Rows of random whole episodes, about `steps` in all. If none is that short, the end of one."""
    lengths = dataset.episode_lengths
    order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths))
    chosen = np.zeros(len(lengths), bool)
    fitting = order[lengths[order] <= steps]
    chosen[fitting[np.cumsum(lengths[fitting]) <= steps]] = True
    rows = chosen.repeat(lengths)
    if (missing := int(steps) - rows.sum()) > steps / 2:
        end = np.cumsum(lengths)[order[~chosen[order]][lengths[order[~chosen[order]]].argmax()]]
        rows[max(0, end - missing) : end] = True
    return rows


def held_out_rows(dataset: Dataset, seed: int) -> Flags:
    return choose_episodes(dataset, min(HELD_OUT_SHARE * len(dataset.rewards), MAX_HELD_OUT_STEPS), seed)


class OwnEpisodes:
    """A policy's rollouts in its card's environment, each with a seed of its own."""

    def __init__(self, card: ModelCard, choose: ChooseActions) -> None:
        self._card, self._choose = card, choose
        self._seeds = itertools.count(FIRST_SEED)
        self._usual_length = card.dataset.transitions / card.dataset.episodes

    def to_fit_on(self, calibration_steps: int) -> Dataset:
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
        """Whole episodes, of about this many steps. The first few show how long this policy's are."""
        episodes: list[Trajectory] = []
        done, count = 0, min(math.ceil(steps / guessed_length), MAX_LANES // 2)
        with tqdm(None, "rollouts", int(steps), unit="step", disable=None, leave=False) as bar:
            while count > 0:
                for episode in roll_out(environment, [*itertools.islice(self._seeds, count)], self._choose):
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
