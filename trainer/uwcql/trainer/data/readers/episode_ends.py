"""Where the episodes of flat arrays end, and how: by their flags, and by what loggers get wrong about those."""

import logging
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from uwcql.protos.tensors import Flags, Floats
from uwcql.trainer.data.episodes import Episodes, Integers
from uwcql.trainer.data.readers.ruler import SAME, Ruler, some, typical
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.wording import counted

logger = logging.getLogger(__name__)

# Flags that a reader may add: for the last row of each environment that it laid end to end, and for a row that holds
# only the observation after a terminal step.
CUTS, FINALS = "cuts", "finals"
_NO_ROWS = np.empty(0, np.int64)
# A reading this many usual ranges away is no state that a reset could lead to.
_GLITCH = 10


def since_last(ends: Flags, rows: Integers) -> Integers:
    """For each of `rows`, which all end an episode, that episode's length."""
    episodes = Episodes.ending_at(ends)
    return episodes.lengths[np.searchsorted(episodes.last_rows, rows)]


def at_limit(terminals: Flags, ends: Flags, limit: int) -> Integers:
    """The terminal rows that a time limit of `limit` steps caused.

    A fall or a goal may come on the last step too. But then some episodes get through that step, or as many end just
    before it.
    """
    episodes = Episodes.ending_at(ends)
    lengths, fell = episodes.lengths, terminals[episodes.last_rows]
    full, nearly_full = lengths == limit, fell & (lengths < limit) & (lengths >= 0.9 * limit - 1)
    piled_up = fell[full].all() and full.sum() > nearly_full.sum() and lengths.max() <= limit
    return episodes.last_rows[full] if piled_up else _NO_ROWS


class EpisodeEnds:
    """Works out the ends from checked float32 arrays and flags, and leaves those unchanged.

    Attributes:
        ends: flags each episode's last row.
        terminals: flags the steps after which nothing more could be earned.
        false_rows: rows that are no steps. Each is the last of its episode, and holds its final observation.
        notes: a sentence on each repair.
    """

    def __init__(self, arrays: Mapping[str, Any], reading: Reading, may_autoreset: bool) -> None:
        self._observations: Floats = arrays["observations"]
        self._successors: Floats | None = arrays.get("next_observations")
        self._distance = Ruler(self._observations)
        marks = [arrays[name] for name in ("timeouts", "episode_terminals") if name in arrays]
        self._cuts = arrays.get(CUTS, np.zeros(len(self._observations), bool)).copy()
        self._cuts[-1] = True  # files are cut at a row count
        self.terminals: Flags = arrays["terminals"].copy()
        self._flagged: Flags = np.logical_or.reduce([self.terminals, *marks])
        self.ends: Flags = self._flagged | self._cuts
        self.false_rows: Integers = np.flatnonzero(arrays.get(FINALS, False))
        self.notes: list[str] = []

        spec = gym.registry.get(reading.env_id or "")
        limit = spec.max_episode_steps if spec else None
        if not marks:
            self._find_unmarked_ends(self._jumps() if reading.repairs else self._exact_jumps(), limit)
        elif reading.repairs:
            self._find_missed_ends(limit)
        if reading.repairs:
            if may_autoreset:
                self._find_autoreset_rows(arrays["rewards"])
            if limit:
                self._drop_terminals_at(limit, arrays.get("timeouts"))
            self.ends[self.false_rows - 1], self.ends[self.false_rows] = False, True

    def _find_unmarked_ends(self, jumps: Integers, limit: int | None) -> None:
        if jumps.size:
            self.ends[jumps] = True
        elif limit:
            self._end_every(limit)
        else:
            logger.warning(
                "The data marks no time limits and has no known environment: episodes end only at its terminals."
            )

    def _find_missed_ends(self, limit: int | None) -> None:
        """Add the ends that a file with flags for time limits has left out."""
        before = np.count_nonzero(self.ends)
        marks_limits = (self._flagged & ~self.terminals & ~self._cuts).any()
        cause = "where the next observation does not lead to the next row"
        if self._successors is not None:
            jumps = self._jumps()
            jumps = jumps[~self.ends[jumps]]
            if jumps.size and (self._are_far(jumps, self._successors) or (not marks_limits and self._are_due(jumps))):
                self.ends[jumps] = True
        elif limit and not self._flagged[~self.terminals].any():
            self._end_every(limit)
            cause = f"at the environment's limit of {limit:,} steps"
        if added := int(np.count_nonzero(self.ends) - before):
            self.notes.append(f"Ended {counted(added, 'episode')} with no flag, {cause}")

    def _end_every(self, limit: int) -> None:
        start = 0
        for end in np.flatnonzero(self.ends).tolist():
            self.ends[start + limit - 1 : end : limit] = True
            start = end + 1

    def _differing(self) -> Integers:
        if self._successors is None:
            return _NO_ROWS
        after, following = self._successors[:-1], self._observations[1:]
        return np.flatnonzero((after != following).any(axis=1))

    def _exact_jumps(self) -> Integers:
        rows = self._differing()
        return rows if 2 * len(rows) < len(self.ends) - 1 else _NO_ROWS

    def _jumps(self) -> Integers:
        """The rows whose next observation is not the next row's, beyond noise. None if the rows are shuffled."""
        if self._successors is None or not (rows := self._differing()).size:
            return _NO_ROWS
        now, after, distance = self._observations, self._successors, self._distance
        sample = some(np.arange(len(now) - 1))
        gaps, steps = distance(after[sample], now[sample + 1]), distance(now[sample], after[sample])
        gaps, steps = gaps[steps > SAME], steps[steps > SAME]  # a plant at rest leads to any row
        if (noise := typical(gaps)) > SAME and typical(gaps, 0.8) > typical(steps) / 10:
            return _NO_ROWS
        gaps = distance(after[rows], now[rows + 1])
        rows, gaps = rows[gaps > max(SAME, 10 * noise)], gaps[gaps > max(SAME, 10 * noise)]
        # A glitch in one copy of a reading leaves the other copies in line.
        around = np.minimum(distance(now[rows], now[rows + 1]), distance(after[rows], after[rows + 1]))
        return rows.compress(gaps < np.maximum(_GLITCH, 10 * around))

    def _are_far(self, jumps: Integers, after: Floats) -> bool:
        """Whether the jumps are too long for a few steps that were thinned out."""
        now, sample = self._observations, some(np.arange(len(after)))
        steps = self._distance(now[sample], after[sample])
        return typical(self._distance(after[jumps], now[jumps + 1])) > 3 * typical(steps[steps > SAME], 0.9)

    def _are_due(self, jumps: Integers) -> bool:
        """Whether the jumps are all that tells the episodes apart, or come where a time limit would."""
        ends = self.ends.copy()
        ends[jumps] = True
        lengths = since_last(ends, jumps)
        odd = int(np.count_nonzero(lengths != Episodes.ending_at(ends).lengths.max()))
        return not self._flagged[:-1].any() or odd <= min(1, len(jumps) - 1)  # a file may start in mid-episode

    def _find_autoreset_rows(self, rewards: Floats) -> None:
        """After each end, Gymnasium's vector environments add a row with no reward that leads to the next start."""
        now = self._observations
        rows = np.flatnonzero(self._flagged & ~self._cuts) + 1
        if self._successors is not None:
            rows = rows[self._distance(self._successors[rows - 1], now[rows]) <= SAME]
        if not rows.size or rewards[rows].any() or self._flagged[rows].any():
            return
        if (inner := some(rows[~self._cuts[rows]])).size and self._lead_to_starts(inner, rows, rewards):
            self.false_rows = rows
            self.notes.append(
                f"Left out {counted(len(rows), 'row')} that Gymnasium's autoreset added, "
                "from an episode's last observation to the next one's first"
            )

    def _lead_to_starts(self, rows: Integers, suspects: Integers, rewards: Floats) -> bool:
        """Whether the resets come after `rows`. Otherwise each is a first step that earned nothing."""
        now, distance = self._observations, self._distance
        arriving, leaving = typical(distance(now[rows - 1], now[rows])), typical(distance(now[rows], now[rows + 1]))
        unpaid = (np.count_nonzero(rewards == 0) - len(suspects) + 1) / len(rewards)
        if rewards[0] and unpaid ** len(suspects) < 1e-3:  # too many zeros for chance
            return (1 if self._successors is None else 4) * leaving > arriving
        is_ordinary = ~self.ends
        is_ordinary[suspects] = False
        others = some(np.flatnonzero(is_ordinary))
        # The file's first row is a first step for certain.
        usual = max(typical(distance(now[others], now[others + 1]), 0.9), distance(now[:1], now[1:2])[0], SAME)
        if leaving > 2 * max(arriving, usual):
            return True
        # Where a step goes as far as a reset, the starts still lie close together.
        before, after = typical(distance(now[rows], now[:1])), typical(distance(now[rows + 1], now[:1]), 0.9)
        return len(rows) > 1 and before > (3 if len(rows) > 2 else 100) * after + SAME

    def _drop_terminals_at(self, limit: int, timeouts: Flags | None) -> None:
        steps = np.delete(np.arange(len(self.ends)), self.false_rows)
        rows = steps[at_limit(self.terminals[steps], self.ends[steps], limit)]
        # One step with both flags is what a goal on the last step looks like.
        if rows.size and not (len(rows) == 1 and timeouts is not None and timeouts[rows[0]]):
            self.terminals[rows] = False
            self.notes.append(
                f"Took {counted(len(rows), 'terminal')} for time limits, "
                f"as every episode that reaches the environment's {limit:,} steps has one"
            )
