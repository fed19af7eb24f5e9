"""Arrays as a replay buffer leaves them: with an axis for the environments, interleaved, half filled or wrapped."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from uwcql.protos.tensors import Flags
from uwcql.trainer.data.episodes import Episodes, Integers
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.array_names import FLAGS, by_step, with_usual_flags
from uwcql.trainer.data.readers.episode_ends import CUTS
from uwcql.trainer.data.readers.flat_arrays import VALUES, as_flags, check_layout, from_arrays, is_wide
from uwcql.trainer.data.readers.interleaving import find_turns
from uwcql.trainer.data.readers.ruler import SAME, Ruler, some
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.wording import counted

_ENDS = ("terminals", "timeouts", "episode_terminals", "dones", "lasts", "ends")


def check_buffer(stored: Mapping[str, Any]) -> None:
    """Check the observations, actions and rewards by their shapes and types, before they are read."""
    values = {name: stored[name] for name in VALUES if name in stored}
    check_layout(values, 2 if _shares_two_axes(values) else 1)


def from_buffer(stored: Mapping[str, np.ndarray], name: str, reading: Reading, **details: Any) -> Log:
    """`from_arrays` for what `find_arrays` names, once each environment's real rows are together and in order."""
    check_buffer(stored)
    buffer = _Buffer(by_step(stored))
    if reading.repairs:
        buffer.drop_zero_tails()
        buffer.untangle()
        buffer.unwrap()
    arrays, guesses = with_usual_flags(buffer.arrays)
    log = from_arrays(arrays, name, reading, **details)
    return replace(log, notes=(*buffer.notes, *guesses, *log.notes), place=buffer.origin.place)


def _shares_two_axes(stored: Mapping[str, Any]) -> bool:
    shapes = {(getattr(array, "shape", None) or ())[:2] for array in stored.values()}
    return len(shapes) == 1 and len(shapes.pop()) == 2


def _step_axes(stored: Mapping[str, np.ndarray]) -> int:
    """2 if every array has an axis for the environments, and else 1."""
    observations, has_flags = stored["observations"], bool(stored.keys() & FLAGS)
    return 2 if _shares_two_axes(stored) and (observations.ndim > 2 or (observations.shape[1] > 1 and has_flags)) else 1


class _Origin:
    """Where in the file each row came from."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self.rows: Integers | None = None

    def place(self, row: int) -> str:
        index = np.unravel_index(row if self.rows is None else self.rows[row], self._shape)
        return f"row {index[0]}" if len(index) == 1 else f"row [{index[0]}, {index[1]}]"


class _Buffer:
    """Flat arrays, in which `CUTS` flags each environment's last row."""

    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        check_layout(stored, axes := _step_axes(stored))
        shape = stored["observations"].shape[:axes]
        rows = int(np.prod(shape))
        self.origin, self.notes = _Origin(shape), list[str]()
        self.arrays = {name: array.reshape((rows, -1) if is_wide(name) else rows) for name, array in stored.items()}
        self.arrays |= {name: as_flags(name, self.arrays[name]) for name in self.arrays.keys() & FLAGS}
        self.arrays[CUTS] = np.arange(rows) == rows - 1
        if len(shape) == 2 and min(shape) > 1:
            grid = np.arange(rows).reshape(shape)
            steps_first = self._fit(grid.T) >= self._fit(grid, margin=1.3)
            self._lay_out(grid.T if steps_first else grid)
            words = ("steps", "environments") if steps_first else ("episodes or environments", "steps")
            self.notes.append(f"Read the first two axes as {shape[0]:,} {words[0]} by {shape[1]:,} {words[1]}")

    def _fit(self, lanes: Integers, margin: float = 1) -> tuple[bool, bool, float]:
        """How well each of `lanes` fits one environment's rows in order: by successors, by flags, then by likeness."""
        now, after = self.arrays["observations"], self.arrays.get("next_observations")
        rows, following, distance = some(lanes[:, :-1].ravel()), lanes[0, 1] - lanes[0, 0], Ruler(now)
        rows = rows[now[rows].any(axis=1)]
        leads = after is not None and 2 * (distance(after[rows], now[rows + following]) <= SAME).sum() > len(rows)
        firsts = self.arrays.get("firsts")
        is_bounded = self._ends()[lanes[:, -1]].all() or (firsts is not None and firsts[lanes[:, 0]].all())
        return (
            bool(leads),
            bool(is_bounded),
            -margin * distance(now[rows], now[rows + following]).sum() / max(1, len(rows)),
        )

    def drop_zero_tails(self) -> None:
        """Drop the rows at each environment's end that were never written."""
        values = [self.arrays[name].reshape(len(self.arrays[name]), -1) for name in VALUES if name in self.arrays]
        lanes = self._lanes()
        if np.logical_or.reduce([array[lanes.last_rows].any(axis=1) for array in values]).all():
            return
        written = np.logical_or.reduce([array.any(axis=1) for array in values])
        rows = np.arange(len(written))
        last_written = np.maximum.reduceat(np.where(written, rows, -1), lanes.starts)
        tail = rows > lanes.per_step(last_written)
        if not tail.all() and not self._is_at_rest(tail, written):
            self._take(np.flatnonzero(~tail), (self.arrays[CUTS] | np.roll(tail, -1))[~tail])
            self.notes.append(
                f"Left out {counted(int(tail.sum()), 'row')} of zeros at the end, which were never filled"
            )

    def _is_at_rest(self, tail: Flags, written: Flags) -> bool:
        """Whether the zeros of `tail` are real: those of a plant that came to rest there."""
        now, after, ends = self.arrays["observations"], self.arrays.get("next_observations"), self._ends()
        if ends[tail].any() and not ends[tail].all():
            return True
        if tail.sum() == 1 and ends[tail].all():
            return True
        lengths = Episodes.ending_at(ends & ~tail).lengths
        if len(lengths) > 1 and self._lanes().counts(tail).max() > lengths.max():
            return False
        if (~written & ~tail).any():
            return True
        last_rows = np.flatnonzero(~tail[:-1] & tail[1:])
        if ends[last_rows].any() or (after is not None and after[last_rows].any()):
            return False
        distance, rows = Ruler(now[~tail]), some(np.flatnonzero(~tail[:-1] & ~tail[1:] & ~ends[:-1]))
        reach = 100 * SAME if after is None else distance(now[rows], after[rows]).max(initial=0)
        return bool((distance(now[last_rows], np.zeros(1)) <= reach).all())

    def untangle(self) -> None:
        """Gather each environment's rows, if they took turns."""
        if self.arrays[CUTS][:-1].any():
            return
        if (lanes := self._environments()) is not None:
            order = lanes.argsort(kind="stable")
            self._take(order, np.diff(lanes[order], append=-1) != 0)
            self.notes.append(f"Untangled {lanes.max() + 1:,} interleaved environments, which had a row each in turn")

    def _environments(self) -> Integers | None:
        """A number for each row's environment, if they took turns."""
        ends, ids = self._ends(), self.arrays.get("episodes")
        if "next_observations" not in self.arrays:
            if ids is not None and np.count_nonzero(np.diff(ids)) > max(len(ids) / 4, 2 * ids.max()):
                return ids
            if not ends.any():
                ends |= self.arrays.get("firsts", False)  # environments that start together show in these as well
        turns = find_turns(self.arrays, ends)
        return np.arange(len(ends)) % turns.environments if turns and turns.certain and turns.environments else None

    def unwrap(self) -> None:
        """Start a ring buffer that has wrapped round at its oldest row."""
        if seams := list(self._seams()):
            order = np.arange(len(self.arrays[CUTS]))
            for start, seam, end in seams:
                order[start:end] = np.roll(order[start:end], start - seam)
            self._take(order, self.arrays[CUTS])
            self.notes.append("Put the rows in order of age, as the last leads to the first, like a full ring buffer's")

    def _seams(self) -> Iterator[tuple[int, int, int]]:
        """For each environment whose last row leads to its first, and which jumps once: its start, jump and end."""
        if (after := self.arrays.get("next_observations")) is None:
            return
        now, lanes, ends = self.arrays["observations"], self._lanes(), self._ends()
        wraps = (after[lanes.last_rows] == now[lanes.starts]).all(axis=1) & ~ends[lanes.last_rows]
        for start, end in zip(lanes.starts[wraps].tolist(), lanes.ends[wraps].tolist(), strict=True):
            jumps = np.flatnonzero(
                (after[start : end - 1] != now[start + 1 : end]).any(axis=1) & ~ends[start : end - 1]
            )
            if len(jumps) == 1 and (now[start:end] == now[start]).all(axis=1).sum() == 1:
                yield start, start + int(jumps[0]) + 1, end

    def _lanes(self) -> Episodes:
        return Episodes.ending_at(self.arrays[CUTS])

    def _ends(self) -> Flags:
        flags = [self.arrays[name] for name in _ENDS if name in self.arrays]
        ends: Flags = np.logical_or.reduce([np.zeros_like(self.arrays[CUTS]), *flags])
        return ends

    def _lay_out(self, lanes: Integers) -> None:
        self._take(lanes.ravel(), np.arange(lanes.size) % lanes.shape[1] == lanes.shape[1] - 1)

    def _take(self, rows: Integers, cuts: Flags) -> None:
        self.arrays = {name: array.take(rows, axis=0) for name, array in self.arrays.items()} | {CUTS: cuts}
        self.origin.rows = rows if self.origin.rows is None else self.origin.rows[rows]
