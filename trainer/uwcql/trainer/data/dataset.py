"""The one record that every file format is read into."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.card import default_action_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import DatasetSummary, Environment, ObservationField, ReferenceReturns
from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.episodes import Episodes

# The most observation and action values in one dataset: 8 GB as float32, or 85 million HalfCheetah steps.
MAX_VALUES = 2 * 10**9
# A column whose deviation is below this share of its mean varies, in float32, only by rounding.
ROUNDING = 1e-6
STEP_ARRAYS = ("observations", "actions", "rewards", "next_observations", "terminals")


@dataclass(frozen=True)
class Dataset:
    """Transitions in episode order, in the environment's own units.

    `terminals` marks the steps after which nothing more could be earned. An episode that met
    a time limit has no such mark: its end shows only in `episode_lengths`.
    """

    name: str
    observations: Floats
    actions: Floats
    rewards: Floats
    next_observations: Floats
    terminals: Flags
    episode_lengths: NDArray[np.int64]
    episode_returns: NDArray[np.float64]
    environment: Environment = field(default_factory=Environment)
    reference_returns: ReferenceReturns = field(default_factory=ReferenceReturns)
    observation_fields: tuple[ObservationField, ...] = ()
    # A table's own names for its columns.
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    next_observation_names: tuple[str, ...] = ()
    action_bounds: tuple[Floats, Floats] | None = None
    # The steps whose successor was left out, if any was.
    before_holes: Flags | None = None
    # The time from one step to the next: in seconds, or in the units of a clock of plain numbers. 0 if it is unknown.
    period: float = 0.0
    # If not, every reward is 0.
    has_rewards: bool = True
    # The plant ran on without end, and the episodes are only the pieces between the log's gaps.
    is_one_run: bool = False

    @property
    def episodes(self) -> Episodes:
        return Episodes(self.episode_lengths)

    def stretches(self) -> Episodes:
        """The runs of steps in which each carries straight on from the one before: episodes, cut at every hole."""
        is_last = self.terminals.copy()
        is_last[self.episodes.last_rows] = True
        is_last[:-1] |= (self.next_observations[:-1] != self.observations[1:]).any(axis=1)  # thinned or shuffled logs
        if self.before_holes is not None:  # a plant at rest looks the same on both sides of a hole
            is_last |= self.before_holes
        return Episodes.ending_at(is_last)

    def named_actions(self) -> Sequence[str]:
        return self.action_names or default_action_names(self.actions.shape[1])

    def usual_length(self) -> int:
        """The length of the episode that the median step is in."""
        return int(np.quantile(self.episode_lengths, 0.5, weights=self.episode_lengths, method="inverted_cdf"))

    def whole_episodes(self) -> Flags:
        """A flag for each episode. It is False for one cut off before half the usual length, whose return misleads.

        The pieces of one run all count, since none is more whole than another.
        """
        lengths = self.episode_lengths
        fell = self.terminals[self.episodes.last_rows] & (lengths > 0)
        return fell | self.is_one_run | (2 * lengths >= self.usual_length())

    def select(self, rows: Flags) -> Self:
        """A dataset of the flagged steps alone. An episode that keeps any of its steps keeps its return."""
        lengths = self.episodes.counts(rows)
        steps = {name: getattr(self, name).compress(rows, axis=0) for name in STEP_ARRAYS}
        before_holes = np.append(~rows[1:], False) | (False if self.before_holes is None else self.before_holes)
        return replace(
            self,
            **steps,
            episode_lengths=lengths[lengths > 0],
            episode_returns=self.episode_returns[lengths > 0],
            before_holes=before_holes[rows],
        )

    def summary(self) -> DatasetSummary:
        checksum = 0
        for name in STEP_ARRAYS:
            checksum = zlib.crc32(np.ascontiguousarray(getattr(self, name)).data, checksum)
        return DatasetSummary(
            name=self.name,
            transitions=len(self.rewards),
            episodes=len(self.episode_returns),
            terminals=int(self.terminals.sum()),
            mean_return=float(self.episode_returns[self.whole_episodes()].mean()),
            checksum=zlib.crc32(self.episode_lengths.data, checksum),
            lacks_rewards=not self.has_rewards,
        )


def from_episodes(
    name: str,
    observations: Sequence[Floats],
    actions: Sequence[Floats],
    rewards: Sequence[Floats],
    terminals: Sequence[Floats | Flags],
    **details: Any,
) -> Dataset:
    """Join episodes into a dataset. Each episode has one observation more than it has steps."""
    return Dataset(
        name=name,
        observations=np.concatenate([rows[:-1] for rows in observations]),
        actions=np.concatenate(actions),
        rewards=np.concatenate(rewards),
        next_observations=np.concatenate([rows[1:] for rows in observations]),
        terminals=np.concatenate(terminals).astype(bool),
        episode_lengths=np.array([len(steps) for steps in rewards]),
        episode_returns=np.array([steps.sum(dtype=np.float64) for steps in rewards]),
        **details,
    )


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise UwcqlError(f"it holds {values:,} observation and action values, and the limit is {MAX_VALUES:,}.")


def check_finite(array: Floats, name: str) -> Floats:
    if not np.isfinite(array).all():
        row, *column = np.argwhere(~np.isfinite(array))[0].tolist()
        place = f"row {row}, column {column[0]}" if column else f"row {row}"
        raise UwcqlError(f"{name} has {array[row, *column]} at {place}. Repair it, or end the episode before it.")
    return array
