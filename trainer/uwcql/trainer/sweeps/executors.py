"""Where jobs run. Each executor yields a function that starts a job and returns its future."""

import logging
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.trainer.sweeps import worker
from uwcql.trainer.sweeps.job import Job

logger = logging.getLogger(__name__)

Submit = Callable[[Job], Future[None]]


@contextmanager
def local_processes(count: int) -> Iterator[Submit]:
    """A process for each job. In a shared pool, one process that is killed would fail every job."""
    running: set[subprocess.Popen[str]] = set()
    starting, closing = threading.Lock(), threading.Event()
    command = [sys.executable, "-P", "-m", worker.__name__]  # -P: the working folder must not shadow a module

    def run(job: Job) -> None:
        with starting:
            if closing.is_set():
                return
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
                encoding="utf-8", errors="replace",
            )  # fmt: skip
            running.add(process)
        complaints = process.communicate(job.model_dump_json())[1].splitlines()
        with starting:
            running.remove(process)
        if process.returncode < 0:
            raise UwcqlError(f"Its process was ended by signal {-process.returncode}. Did memory run out?")
        if process.returncode:
            raise UwcqlError(complaints[-1] if complaints else f"Its process ended with status {process.returncode}.")

    with ThreadPoolExecutor(count) as threads:
        try:
            yield lambda job: threads.submit(run, job)
        finally:
            with starting:
                closing.set()
                for process in running:
                    process.terminate()  # it saves a checkpoint first


@contextmanager
def dask_cluster(scheduler: str) -> Iterator[Submit]:
    """Dask hands a lost worker's job to another, which goes on from its checkpoint."""
    import distributed

    logging.getLogger("distributed").setLevel(logging.ERROR)
    try:
        client = distributed.Client(scheduler, timeout=defaults.TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UwcqlError(f"No Dask scheduler answers at {scheduler}: {first_line(error)}") from None
    with client:
        if not client.nthreads():
            logger.info("The cluster has no workers yet, so the runs will wait for some.")
        executor = client.get_executor(pure=False)
        try:
            yield partial(executor.submit, worker.work)
        finally:
            executor.shutdown(wait=False)  # cancels what has not started
