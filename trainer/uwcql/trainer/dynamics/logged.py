"""A log as tensors: what the dynamics model is fitted on, checked against, and starts its rollouts from."""

import numpy as np
import torch
from torch import Tensor

from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import ROUNDING, Dataset
from uwcql.trainer.data.glitches import rows_without_glitches
from uwcql.trainer.data.holding_out import choose_steps, stretches_needed
from uwcql.trainer.data.merit import episode_weights, merits, openings
from uwcql.trainer.data.windows import sound_ages

# A fit draws only a few million rows, so it would gain nothing from more.
MAX_ROWS, MAX_VALUES = 1_000_000, 40_000_000
# Longer episodes that never end in a terminal are taken for stretches of a plant that runs on.
LONGEST_EPISODE = 2000
# The model matters most where good episodes go, and in their openings, which a log has few of.
RETURN_PREFERENCE, OPENING_SHARE, OPENING_PREFERENCE = 3.0, 0.25, 2.0


class Logged:
    """All is in the environment's units.

    Attributes:
        runs_on: whether the plant runs on without end, so that no step is a start like any other.
        ages: for each step, how many lead straight to it.
        following: for each step, how many carry straight on from it.
        sound: the steps that have no glitch.
        held_out: the sound steps that no fit sees. With none to spare, there are none.
        weights: how often a fit should draw each step.
        deviations: of each observation, or 1 if it is constant.
        per_usual_move: 1 over each action's mean move in a step, or 0 if it never moves.
    """

    def __init__(self, dataset: Dataset, held_out: Flags) -> None:
        most = min(MAX_ROWS, MAX_VALUES // (dataset.observations.shape[1] + dataset.actions.shape[1]))
        if len(held_out) > 1.1 * most:
            taken = held_out | choose_steps(dataset, most, stretches_needed(dataset, most), seed=0)
            dataset, held_out = dataset.select(taken), held_out[taken]
        self.dataset, self.rows = dataset, len(held_out)
        self.observations, self.actions = torch.from_numpy(dataset.observations), torch.from_numpy(dataset.actions)
        self.next_observations = torch.from_numpy(dataset.next_observations)
        self.rewards, self.terminals = torch.from_numpy(dataset.rewards), torch.from_numpy(dataset.terminals)
        self.runs_on = dataset.is_one_run or (dataset.usual_length() > LONGEST_EPISODE and not dataset.terminals.any())
        self.step_size = self.observations.shape[1] + self.actions.shape[1]

        sound = rows_without_glitches(dataset.observations, dataset.next_observations)
        sound = sound if (sound & ~held_out).any() else np.ones_like(sound)
        self.sound, self.held_out = torch.from_numpy(sound), torch.from_numpy(sound & held_out)
        self.ages = torch.from_numpy(sound_ages(dataset))
        lasts = torch.nonzero(self.ages.roll(-1) == 0).squeeze(1)
        self.following = lasts[torch.searchsorted(lasts, rows := torch.arange(self.rows))] - rows

        weights = dataset.episodes.per_step(episode_weights(merits(dataset), RETURN_PREFERENCE)) * (sound & ~held_out)
        self.episode_weights = torch.from_numpy(weights)
        in_opening = torch.from_numpy(openings(dataset, 0 if self.runs_on else OPENING_SHARE))
        self.weights = self.episode_weights * (1 + OPENING_PREFERENCE * in_opening)

        seen = torch.cat([self.observations[self.sound & (self.ages == 0)], self.next_observations[self.sound]])
        deviations, mean = torch.std_mean(seen, dim=0, correction=0)
        self.rounding = ROUNDING * mean.abs()
        self.deviations = torch.where(deviations > self.rounding, deviations, 1)
        self.least, self.greatest = seen.amin(0), seen.amax(0)
        self.usual_action, follows = self.actions.mean(0), self.ages[1:] > 0
        moves = follows.float() @ self.actions.diff(dim=0).abs() / follows.sum().clamp(min=1)
        self.per_usual_move = torch.where(moves > 0, 1 / moves, 0)

    def steps(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.observations[rows], self.actions[rows], self.next_observations[rows]

    def pasts(self, rows: Tensor, steps: int) -> Tensor:
        """The observation and action of the `steps` steps before each row, newest first, as (rows, steps * size).

        Before a stretch's first step, the plant is taken to have been at rest under the usual action.
        """
        lags, ages = torch.arange(1, steps + 1), self.ages[rows, None]
        places = rows[:, None] - lags.minimum(ages)
        actions = torch.where((lags <= ages).unsqueeze(2), self.actions[places], self.usual_action)
        return torch.cat([self.observations[places], actions], dim=2).flatten(1)

    def has_past(self, steps: int) -> Tensor:
        """A flag for each step whose last `steps` are known, or lie before a start, where every episode is alike."""
        known = self.ages >= steps
        return known if self.runs_on and (known & (self.weights > 0)).any() else torch.ones_like(known)
