"""Sharing this machine's GPUs and cores among a sweep's processes."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from uwcql.trainer.sweeps.job import Job

logger = logging.getLogger(__name__)

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]  # -P: the working folder must not shadow a module


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus_for(jobs: list[Job]) -> list[str]:
    """The usable GPUs, as CUDA_VISIBLE_DEVICES names them. There are none if no job would take one."""
    if all(job.device() == "cpu" for job in jobs):
        return []
    problems = _survey()
    for problem in filter(None, problems):
        logger.warning("Leaving out a GPU, because %s.", problem)
    # Torch counts only the GPUs in this list, from 0.
    listed = os.environ.get(VISIBLE_GPUS)
    names = listed.split(",") if listed else map(str, range(len(problems)))
    return [name.strip() for name, problem in zip(names, problems, strict=False) if not problem]


def _survey() -> list[str | None]:
    """For each visible GPU, why it cannot be used, or None if it can.

    The survey runs in a process of its own, since one that has tried a GPU holds some of its memory until it ends.
    """
    done = subprocess.run(
        python_command("uwcql.trainer.hardware.gpus"), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        return [f"looking for GPUs ended with status {done.returncode}"]
    return list(json.loads(done.stdout.splitlines()[-1]))


class Placement:
    """Gives each job that wants a GPU the one with the fewest jobs, and hides the others from its process."""

    def __init__(self, gpus: list[str]) -> None:
        self._jobs_on, self._lock = dict.fromkeys(gpus, 0), threading.Lock()

    def takes_gpu(self, job: Job) -> bool:
        return bool(self._jobs_on) and job.device() != "cpu"

    @contextmanager
    def environment(self, job: Job) -> Iterator[dict[str, str]]:
        """The variables for the job's process. Its GPU counts as busy until the block ends."""
        if not self.takes_gpu(job):
            # Hide the GPUs: one that was too full for the survey may be free by now, and every job would pile onto it.
            yield os.environ | ({VISIBLE_GPUS: ""} if job.device() == "auto" else {})
            return
        with self._lock:
            gpu = min(self._jobs_on, key=self._jobs_on.__getitem__)
            self._jobs_on[gpu] += 1
        try:
            yield os.environ | {VISIBLE_GPUS: gpu}
        finally:
            with self._lock:
                self._jobs_on[gpu] -= 1
