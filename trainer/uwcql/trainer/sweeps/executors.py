"""Where jobs run. Each executor yields a function that starts a job and returns its future."""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support import defaults
from uwcql.trainer.sweeps import worker
from uwcql.trainer.sweeps.job import Job
from uwcql.trainer.sweeps.placement import Placement, cores, python_command

logger = logging.getLogger(__name__)

Submit = Callable[[Job], Future[None]]


@contextmanager
def local_processes(workers: int | None, gpus: list[str]) -> Iterator[Submit]:
    """Run each job in a process of its own. In a shared pool, one process that is killed would fail every job.

    Without `workers`, each of the `gpus` takes one job at a time, and so does each core that no GPU's job needs.
    """
    running: set[subprocess.Popen[str]] = set()
    starting, closing = threading.Lock(), threading.Event()
    command, placement = python_command(worker.__name__), Placement(gpus)

    def run(job: Job) -> None:
        with placement.environment(job) as environment:
            run_process(job, environment)

    def run_process(job: Job, environment: dict[str, str]) -> None:
        with starting:
            if closing.is_set():
                return
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
                encoding="utf-8", errors="replace", env=environment,
            )  # fmt: skip
            running.add(process)
        error_lines = process.communicate(job.model_dump_json())[1].splitlines()
        with starting:
            running.remove(process)
        if process.returncode < 0:
            raise UwcqlError(f"Its process was ended by signal {-process.returncode}. Did memory run out?")
        if process.returncode:
            raise UwcqlError(error_lines[-1] if error_lines else f"Its process ended with status {process.returncode}.")

    with ExitStack() as stack:
        on_cpu = on_gpu = stack.enter_context(ThreadPoolExecutor(workers or max(cores() - len(gpus), 1)))
        if gpus and not workers:
            on_gpu = stack.enter_context(ThreadPoolExecutor(len(gpus)))
        try:
            yield lambda job: (on_gpu if placement.takes_gpu(job) else on_cpu).submit(run, job)
        finally:
            with starting:
                closing.set()
                for process in running:
                    process.terminate()  # it saves a checkpoint first


@contextmanager
def dask_cluster(scheduler: str) -> Iterator[Submit]:
    """Run jobs on a Dask cluster. Dask hands a lost worker's job to another, which goes on from its checkpoint."""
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
