"""The past of a logged step, in the form that `uwcql.protos.memory` describes. It is gathered only when asked for."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.tensors import Floats
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.glitches import plausible_range

# The share of rows that are made to look like one of the first steps after taking over a running plant.
TAKEOVER_SHARE = 0.15


def gather_pasts(observations: Any, actions: Any, newest: Any, lags: Any, counts: Any, xp: ModuleType = np) -> Any:
    """Pasts, as (rows, past size). The arrays are those of `xp`, which is NumPy or torch.

    Args:
        observations: (steps, observation size), of a whole log.
        actions: (steps, action size).
        newest: (rows,), the index of each past's newest step.
        lags: 0 to the history's length less 1.
        counts: (rows, 2) as float32, how many observations and actions of each past are known.
    """
    places = (newest[:, None] - lags).clip(min=0)
    steps = xp.concatenate([observations[places], actions[places]], axis=2)
    return xp.concatenate([steps.reshape(len(newest), -1), counts], axis=1)


def pasts_of(observations: Floats, actions: Floats, rows: NDArray[np.int64], history: int) -> Floats:
    """The pasts of these rows of one unbroken run of steps."""
    if not history:
        return np.empty((len(rows), 0), np.float32)
    counts = np.column_stack([rows, rows]).astype(np.float32)
    pasts: Floats = gather_pasts(observations, actions, rows - 1, np.arange(history), counts)
    return pasts


def takeover_counts(counts: Any, draws: Any, history: int) -> Any:
    """`counts` (rows, 2), of which some are cut short as if the policy had only just taken over.

    Half of those know the action that was in force before. `draws` is (rows, 3), uniform from 0 to 1.
    """
    steps = (draws[:, :1] ** 2 * history) // 1  # the very first steps are the hardest, so they come most often
    limits = steps + (draws[:, 1:2] >= TAKEOVER_SHARE) * history
    cut = counts.clip(max=limits)
    cut[:, 1:] = counts[:, 1:].clip(max=limits + (draws[:, 2:] < 0.5))
    return cut


def median_moves(moves: NDArray[np.floating]) -> NDArray[np.float64]:
    """For each column of `moves`, the median size of those that are not 0. It is 0 if all are."""
    return np.array([np.median(sizes[sizes > 0]) if sizes.any() else 0 for sizes in np.abs(moves.T)], np.float64)


def sound_ages(dataset: Dataset) -> NDArray[np.int64]:
    """For each step, how many lead straight to it with no hole or glitch. One spike would drown the usual changes."""
    low, high = plausible_range(dataset.observations)
    is_last = ((dataset.observations < low) | (dataset.observations > high)).any(axis=1)
    is_last |= np.roll(is_last, -1)
    is_last[dataset.stretches().last_rows] = True
    return Episodes.ending_at(is_last).ages()


class Windows:
    """The pasts of a dataset's steps. None reaches across a hole, and with no history they have no columns."""

    def __init__(self, dataset: Dataset, history: int) -> None:
        self.dataset, self.history = dataset, history
        self.known = sound_ages(dataset).clip(max=history).astype(np.float32) if history else np.empty(0, "f4")

    def before(self, rows: NDArray[np.int64], takeovers: np.random.Generator | None = None) -> Floats:
        """The pasts of these steps' observations. With `takeovers`, a share of them is cut short."""
        return self._pasts(rows, 0, takeovers)

    def after(self, rows: NDArray[np.int64]) -> Floats:
        """The pasts of these steps' next observations."""
        return self._pasts(rows, 1, None)

    def _pasts(self, rows: NDArray[np.int64], ahead: int, takeovers: np.random.Generator | None) -> Floats:
        if not self.history:
            return np.empty((len(rows), 0), np.float32)
        counts = np.column_stack([self.known[rows]] * 2) + ahead
        if takeovers:
            counts = takeover_counts(counts, takeovers.random((len(rows), 3), np.float32), self.history).astype("f4")
        data = self.dataset
        pasts: Floats = gather_pasts(data.observations, data.actions, rows - 1 + ahead, np.arange(self.history), counts)
        return pasts
