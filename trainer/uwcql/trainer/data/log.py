"""What a reader found, and which of its rows can be learned from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.card import default_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.columns import TRUSTED, matching
from uwcql.trainer.data.dataset import STEP_ARRAYS, Dataset
from uwcql.trainer.data.sentinels import action_sentinels, reward_sentinels, rows_with, sentinels_by_column
from uwcql.trainer.data.wording import first_few


@dataclass(frozen=True)
class Log:
    """Every row of a file. `usable` is False for an episode's last row if the observation after it is unknown.

    Such a row cannot be learned from, but its reward counts towards the return.

    Attributes:
        rows: has NaN wherever the file has no reading.
        notes: a sentence on each thing that the reader mended or left out, for the user.
        place: turns an index into `rows` into words that find it in the file, such as "line 12".
        other_columns: by name, those that a reward formula needs, and that are neither observations nor actions.
    """

    rows: Dataset
    usable: Flags
    reward_name: str = "reward"
    notes: tuple[str, ...] = ()
    place: Callable[[int], str] = "row {}".format
    other_columns: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)

    def transitions(self) -> Dataset:
        """The rows that have a known successor, whether or not they hold sentinels."""
        if self.usable.all():
            return self.rows
        steps = {name: getattr(self.rows, name)[self.usable] for name in STEP_ARRAYS}
        return replace(self.rows, **steps, episode_lengths=self.rows.episodes.counts(self.usable))

    def without_sentinels(self, trusted: Sequence[str]) -> tuple[Dataset, str]:
        """The transitions that hold no sentinel, and a sentence on what was left out, if anything was."""
        rows = self.rows
        in_sensors, in_actions, in_rewards = self._sentinels(trusted)
        if not (in_sensors or in_actions or in_rewards.size):
            return self.transitions(), ""

        findings = first_few([*self._findings(in_sensors, in_actions, in_rewards)], "; ")
        unseen = rows_with(rows.next_observations, in_sensors)
        spoiled = rows_with(rows.observations, in_sensors) | rows_with(rows.actions, in_actions)
        spoiled |= np.isin(rows.rewards, in_rewards)
        if 2 * (unseen & rows.terminals).sum() > rows.terminals.sum():
            # Here a crash kills the sensor. The crashes must stay, and a terminal step needs no successor.
            is_crash = (unseen & rows.terminals)[:, None]
            rows = replace(rows, next_observations=np.where(is_crash, rows.observations, rows.next_observations))
            unseen &= ~rows.terminals
        spoiled |= unseen
        kept = self.usable & ~spoiled
        if not kept.any():
            raise UwcqlError(f"every step in it has a sentinel value: {findings}. Leave out a column that is dead.")
        rewards = _credible_rewards(rows, spoiled, np.isin(rows.rewards, in_rewards))
        steps = f"{(self.usable & spoiled).sum():,} of {self.usable.sum():,} steps"
        return (
            replace(rows, episode_returns=rows.episodes.sums(rewards)).select(kept),
            f"Left out {steps} for sentinel values, which mark glitches: {findings}. "
            f"If a column's are real, pass --column {TRUSTED}=NAME",
        )

    def _sensor_names(self) -> Sequence[str]:
        rows = self.rows
        return rows.observation_names or default_names(rows.observations.shape[1], rows.observation_fields)

    def _sentinels(self, trusted: Sequence[str]) -> tuple[dict[int, Floats], dict[int, Floats], Floats]:
        """The sentinel values of the sensors and actions, by column, and of the reward. A trusted column has none."""
        rows, sensors, actions = self.rows, self._sensor_names(), self.rows.named_actions()
        for pattern in trusted:
            if not matching([*sensors, *actions, self.reward_name], [pattern]):
                raise UwcqlError(f"it has no observation, action or reward {pattern!r} to trust.")
        in_sensors = sentinels_by_column(rows.observations, rows.next_observations)
        in_actions = action_sentinels(rows.actions)
        in_rewards = reward_sentinels(rows.rewards, rows.terminals, rows.episodes.last_rows)
        for found, names in ((in_sensors, sensors), (in_actions, actions)):
            for column in matching(names, trusted):
                found.pop(column, None)
        return in_sensors, in_actions, in_rewards[:0] if matching([self.reward_name], trusted) else in_rewards

    def _findings(
        self, in_sensors: dict[int, Floats], in_actions: dict[int, Floats], in_rewards: Floats
    ) -> Iterator[str]:
        rows, sensors = self.rows, self._sensor_names()
        for column, values in in_sensors.items():
            now, after = rows.observations[:, column], rows.next_observations[:, column]
            # Most readings come twice: as the end of one step, and as the start of the next.
            is_new = (after != np.roll(now, -1)) & (after != now)
            yield from _counted(sensors[column], values, np.append(now, after[is_new]))
        for column, values in in_actions.items():
            yield from _counted(rows.named_actions()[column], values, rows.actions[:, column])
        yield from _counted(self.reward_name, in_rewards, rows.rewards)


def _credible_rewards(rows: Dataset, glitchy: Flags, is_sentinel: Flags) -> Floats:
    """The rewards to add up into returns. One that may have been computed from a sentinel becomes its episode's mean.

    That is any reward that lies far outside the range of the steps without glitches.
    """
    rewards = rows.rewards.astype(np.float64)
    low, high = rewards[~glitchy].min(), rewards[~glitchy].max()
    credible = ~is_sentinel & (low - (high - low) <= rewards) & (rewards <= high + (high - low))
    ordinary = credible & ~rows.terminals
    episodes = rows.episodes
    averages = episodes.sums(np.where(ordinary, rewards, 0)) / episodes.counts(ordinary).clip(min=1)
    return np.where(credible, rows.rewards, episodes.per_step(averages.astype(np.float32)))


def _counted(name: str, sentinels: Floats, readings: Floats) -> Iterator[str]:
    values, counts = np.unique(readings[np.isin(readings, sentinels)], return_counts=True)
    for value, count in zip(values, counts, strict=True):
        yield f"{name} has {value:.7g} in {count:,} row{'s' * int(count > 1)}"
