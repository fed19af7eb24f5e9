"""Saving served episodes, for `uwcql calibrate`. A thread of its own does the writing."""

import itertools
import logging
import secrets
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from uwcql.protos.files import staged

logger = logging.getLogger(__name__)

# A longer episode is saved in parts, so that an endless one neither fills memory nor is lost in a crash.
STEPS_PER_FILE = 5000
# With this many bytes waiting for a slow disk, further episodes are dropped.
MAX_WAITING_BYTES = 2**28


class Recorder:
    def __init__(self, folder: Path, observation_size: int, action_size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first episode
        self._folder, self._sizes = folder, (observation_size, action_size)
        self._writer = ThreadPoolExecutor(1, "uwcql-recorder")
        self._token, self._numbers = secrets.token_hex(4), itertools.count()  # replicas may share a folder
        self._lock, self._waiting_bytes = threading.Lock(), 0
        self.lost = 0

    def start(self) -> "Recording":
        return Recording(self)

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
                np.savez(path, observations=observations, actions=actions[:-1])  # the last action led nowhere yet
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
        if len(self._steps) > STEPS_PER_FILE:
            self.save()

    def save(self) -> None:
        if len(self._steps) > 1:
            self._recorder.save(b"".join(self._steps), self._alarmed)
        self._steps, self._alarmed = [], False
