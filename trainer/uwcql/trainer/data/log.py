"""What a reader found."""

import glob
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.card import default_names
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.columns import matching
from uwcql.trainer.data.dataset import STEP_ARRAYS, Dataset


@dataclass(frozen=True)
class Log:
    """Every row of a file. `usable` is False for an episode's last row if the observation after it is unknown.

    Such a row cannot be learned from, but its reward counts towards the return.

    Attributes:
        rows: has NaN wherever the file has no reading.
        notes: a sentence on each thing that the reader mended or left out, for the user.
        place: turns an index into `rows` into words that find it in the file, such as "line 12".
        other_columns: by name, those that a reward formula needs, and that are neither observations nor actions.
        files: if several were joined, each one's rows, by its name.
        first_time: where its clock starts, if it has one.
    """

    rows: Dataset
    usable: Flags
    reward_name: str = "reward"
    notes: tuple[str, ...] = ()
    place: Callable[[int], str] = "row {}".format
    other_columns: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    files: Mapping[str, slice] = field(default_factory=dict)
    first_time: float | None = None

    def transitions(self) -> Dataset:
        """The rows that have a known successor, whether or not they hold holes or sentinels."""
        rows = self.rows
        if self.usable.all():
            return rows
        return replace(
            rows,
            **{name: getattr(rows, name).compress(self.usable, axis=0) for name in STEP_ARRAYS},
            episode_lengths=rows.episodes.counts(self.usable),
        )

    def without_rewards(self) -> Log:
        rewards, returns = np.zeros_like(self.rows.rewards), np.zeros_like(self.rows.episode_returns)
        return replace(self, rows=replace(self.rows, rewards=rewards, episode_returns=returns, has_rewards=False))

    def sensor_names(self) -> Sequence[str]:
        rows = self.rows
        return rows.observation_names or default_names(rows.observations.shape[1], rows.observation_fields)

    def next_sensor_names(self) -> Sequence[str]:
        return self.rows.next_observation_names or [f"next_{name}" for name in self.sensor_names()]

    def is_reward(self, name: str) -> bool:
        return position_of(name, [self.reward_name]) is not None


def position_of(name: str, names: Sequence[str]) -> int | None:
    """Where `name` is among `names`, in any letter case. It is no pattern."""
    return next(iter(matching(names, [glob.escape(name)])), None)
