"""Saving served episodes, for `uwcql calibrate`. A thread of its own does the writing."""

import io
import itertools
import logging
import secrets
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.support import defaults
from uwcql.support.atomic_files import clear_leftovers, flush_to_disk, scratch_folder

logger = logging.getLogger(__name__)

# A longer episode is saved in parts, so that an endless one neither fills memory nor is lost in a crash.
STEPS_PER_FILE = 5000
# With this many bytes waiting for a slow disk, further episodes are dropped. Open episodes may hold as many again.
MAX_WAITING_BYTES = 2**28
# What Python needs to hold a waiting episode, beside its steps. For a short one that is most of its size.
EPISODE_OVERHEAD_BYTES = 200
# Flushing a file guards it against a power cut, but is most of a write's time. It is skipped while this many wait.
BACKLOG = 256
# How long the writer may go on once the server's grace period is over.
LAST_SECONDS = 3.0
LOSS_LOGGED_EVERY_SECONDS = 60


class _Unsaved(NamedTuple):
    steps: bytes
    alarmed: bool
    ended_at: float


class Recorder:
    """Writes one model's episodes to a folder. It drops episodes rather than hold the server up, and counts them."""

    def __init__(self, folder: Path, observation_names: Sequence[str], layout: MemoryLayout) -> None:
        if folder.is_file():
            raise UwcqlError(f"{folder} is a file, and --record needs a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first episode
        clear_leftovers(folder)
        self._folder, self._names = folder, np.array(observation_names)
        self.layout = layout
        self._token, self._numbers = secrets.token_hex(4), itertools.count()  # replicas may share a folder
        self._changed = threading.Condition()
        self._waiting: deque[_Unsaved] = deque()  # each stays here until it is saved or lost
        self._waiting_bytes = self.open_recordings = self.lost = 0
        self._is_closed, self._quiet_until = False, 0.0
        self.steps_per_file = STEPS_PER_FILE
        # A daemon, so that a disk which hangs cannot keep the server from exiting.
        self._writer = threading.Thread(target=self._write_until_closed, name="uwcql-recorder", daemon=True)
        self._writer.start()

    def start(self) -> Recording:
        """Begin a lane's recording. The more are open, the fewer steps each may hold before it is saved."""
        self.open_recordings += 1
        room = MAX_WAITING_BYTES // (self.open_recordings * self.layout.step_bytes)
        self.steps_per_file = max(1, min(STEPS_PER_FILE, room))
        return Recording(self)

    def save(self, steps: bytes, alarmed: bool) -> None:
        """Queue steps to be written as one file."""
        with self._changed:
            if self._waiting_bytes > MAX_WAITING_BYTES:
                self._lose("the disk is too far behind")
                return
            self._waiting_bytes += len(steps) + EPISODE_OVERHEAD_BYTES
            self._waiting.append(_Unsaved(steps, alarmed, time.time()))
            self._changed.notify_all()

    def wait_until_saved(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, seconds)

    def close(self) -> None:
        """Stop the writer after at most `LAST_SECONDS`, and log how many episodes were never saved."""
        try:
            self.wait_until_saved(LAST_SECONDS)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            self._writer.join(timeout=1)  # to finish the file that it is writing
            if unsaved := self.unsaved():
                logger.error("recordings lost", extra={"episodes": unsaved, "folder": str(self._folder)})

    def unsaved(self) -> int:
        with self._changed:
            return self.lost + len(self._waiting)

    def _write_until_closed(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if self._is_closed:
                    return
                episodes = list(itertools.islice(self._waiting, BACKLOG))
            saved = 0
            try:
                with scratch_folder(self._folder) as scratch:
                    for episode in episodes:
                        if self._is_closed:
                            return
                        path = self._write(episode, scratch)
                        if len(self._waiting) < BACKLOG:
                            flush_to_disk(path)
                        path.replace(self._folder / path.name)
                        saved += 1
                        self._take_oldest()
            except (OSError, MemoryError) as error:
                for _ in episodes[saved:]:
                    self._take_oldest(lost_because=repr(error))

    def _write(self, episode: _Unsaved, folder: Path) -> Path:
        observations, actions = self.layout.split_steps(episode.steps)
        actions = actions[:-1]  # no observation shows what the last one led to
        # In memory first: after each system call, this thread must wait its turn behind the event loop.
        np.savez(content := io.BytesIO(), observations=observations, actions=actions, observation_names=self._names)
        ended = time.strftime("%Y%m%d-%H%M%S", time.localtime(episode.ended_at))
        ending = defaults.ALARM_RECORDING if episode.alarmed else ".npz"
        path = folder / f"{ended}-{self._token}-{next(self._numbers):06d}{ending}"
        path.write_bytes(content.getbuffer())
        return path

    def _take_oldest(self, lost_because: str = "") -> None:
        with self._changed:
            self._waiting_bytes -= len(self._waiting.popleft().steps) + EPISODE_OVERHEAD_BYTES
            if lost_because:
                self._lose(lost_because)
            if not self._waiting:
                self._changed.notify_all()

    def _lose(self, cause: str) -> None:
        self.lost += 1
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + LOSS_LOGGED_EVERY_SECONDS
            logger.error("episode not recorded", extra={"cause": cause, "lost": self.lost})


class Recording:
    """The steps of one lane that have not yet been handed to the recorder."""

    __slots__ = ("_alarmed", "_count", "_recorder", "_steps")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps, self._count, self._alarmed = bytearray(), 0, False

    def add(self, memory_before: bytes, memory: bytes, alarmed: bool) -> None:
        """Append the step in `memory`, and rewrite the one before, whose action the client may have corrected."""
        if self._count and not memory_before:  # a file has no way to mark a gap
            self._save()
        step_of = self._recorder.layout.step_of
        step = step_of(memory)
        self._steps[-len(step) :] = step_of(memory_before) + step
        self._count += bool(memory_before)
        self._alarmed |= alarmed
        if self._count >= self._recorder.steps_per_file:
            self._save()

    def end(self) -> None:
        self._save()
        self._recorder.open_recordings -= 1

    def _save(self) -> None:
        if self._count:
            self._recorder.save(bytes(self._steps), self._alarmed)
        self._steps, self._count, self._alarmed = bytearray(), 0, False
