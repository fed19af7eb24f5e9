"""Saving served episodes, for `uwcql calibrate`. A thread of its own does the writing."""

import itertools
import logging
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.files import staged

logger = logging.getLogger(__name__)

# A longer episode is saved in parts, so that an endless one neither fills memory nor is lost in a crash.
STEPS_PER_FILE = 5000
# With this many bytes waiting for a slow disk, further episodes are dropped. Open ones share as much again.
MAX_WAITING_BYTES = 2**28


class Recorder:
    def __init__(self, folder: Path, observation_names: Sequence[str], action_size: int) -> None:
        if folder.is_file():
            raise UwcqlError(f"{folder} is a file, and --record needs a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first episode
        self._folder, self._names, self._sizes = (
            folder,
            np.array(observation_names),
            (len(observation_names), action_size),
        )
        self._writer = ThreadPoolExecutor(1, "uwcql-recorder")
        self._token, self._numbers = secrets.token_hex(4), itertools.count()  # replicas may share a folder
        self._lock, self._waiting_bytes = threading.Lock(), 0
        self._open: weakref.WeakSet[Recording] = weakref.WeakSet()
        self.lost, self.steps_per_file = 0, STEPS_PER_FILE

    def start(self) -> "Recording":
        self._open.add(recording := Recording(self))
        room = MAX_WAITING_BYTES // (len(self._open) * 4 * sum(self._sizes))
        self.steps_per_file = max(1, min(STEPS_PER_FILE, room))
        return recording

    def save(self, steps: bytes, alarmed: bool) -> None:
        with self._lock:
            if self._waiting_bytes > MAX_WAITING_BYTES:
                self.lost += 1
                return
            self._waiting_bytes += len(steps)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._token}-{next(self._numbers):06d}{'-alarm' * alarmed}.npz"
        self._writer.submit(self._write, name, steps)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, name: str, steps: bytes) -> None:
        rows = np.frombuffer(steps, np.float32).reshape(-1, sum(self._sizes))
        observations, actions = np.split(rows, self._sizes[:1], axis=1)
        failed = False
        try:
            with staged(self._folder / name) as path:
                # The last action has led nowhere yet.
                np.savez(path, observations=observations, actions=actions[:-1], observation_names=self._names)
        except OSError as error:
            logger.error("episode not recorded", extra={"cause": str(error)})
            failed = True
        with self._lock:
            self._waiting_bytes -= len(steps)
            self.lost += failed


class Recording:
    """One lane's steps since its last file."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps: list[bytes] = []
        self._alarmed = False

    def add(self, step_before: bytes, step: bytes, alarmed: bool) -> None:
        """`step_before` comes again because the client may have corrected its action."""
        self._steps[-1:] = (step_before, step) if step_before else (step,)
        self._alarmed |= alarmed
        if len(self._steps) > self._recorder.steps_per_file:
            self.save()

    def save(self) -> None:
        if len(self._steps) > 1:
            self._recorder.save(b"".join(self._steps), self._alarmed)
        self._steps, self._alarmed = [], False
