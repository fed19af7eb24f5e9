"""`sweep`: runs the jobs of a plan that have no result yet, and reports on all."""

import logging
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

from uwcql.evaluator.digits import margin, number
from uwcql.evaluator.environments import import_environment
from uwcql.evaluator.statistics import confidence_interval
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support import defaults
from uwcql.support.atomic_files import is_free
from uwcql.trainer.sweeps.curves import write_curves
from uwcql.trainer.sweeps.executors import Submit, dask_cluster, local_processes
from uwcql.trainer.sweeps.job import Job
from uwcql.trainer.sweeps.placement import gpus_for
from uwcql.trainer.sweeps.plan import read_jobs
from uwcql.trainer.sweeps.tables import Outcome, write_csv, write_markdown

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    table: str
    outcomes: list[Outcome]

    def check_complete(self) -> None:
        if failed := sum(outcome.result is None for outcome in self.outcomes):
            raise UwcqlError(
                f"{failed} of {len(self.outcomes)} runs failed, for the reasons under the table. "
                "The same command tries them again."
            )


def sweep(
    plan: str | Path,
    out: str | Path | None = None,
    *,
    data: str | Path = ".",
    env: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Train and score every run of `plan` that has no result yet, and write the tables and curves to `out`.

    A run that fails stops no other, and raises nothing: its outcome holds the reason.
    """
    if workers is not None and (workers < 1 or scheduler):
        raise UwcqlError("--workers counts local processes: it must be 1 or more, and cannot go with --scheduler.")
    folder = Path(out) if out else Path(defaults.SWEEPS_FOLDER, Path(plan).stem)
    if not is_free(folder) and not (folder / defaults.SWEEP_MARKER).exists():
        raise UwcqlError(f"{folder} holds something other than a sweep. Choose another --out.")
    if env:
        import_environment(env)
    jobs = read_jobs(Path(plan), folder, Path(data), env)
    pending = [job for job in jobs if job.result() is None]
    logger.info("Runs: %d, of which %d are finished", len(jobs), len(jobs) - len(pending))

    with dask_cluster(scheduler) if scheduler else local_processes(workers, gpus_for(pending)) as submit:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / defaults.SWEEP_MARKER).touch()
        failures = _run(pending, submit)
    outcomes = [Outcome(job, job.result(), failures.get(job.folder, "")) for job in jobs]
    write_csv(outcomes, folder / "results.csv")
    write_curves(outcomes, folder / "curves.png")
    return Sweep(folder, write_markdown(outcomes, folder / "table.md"), outcomes)


def _run(jobs: list[Job], submit: Submit) -> dict[Path, str]:
    """Run the jobs, logging each as it ends. Returns the reason for each failure, by the job's folder."""
    futures = {submit(job): job for job in jobs}
    failures = {}
    try:
        for done, future in enumerate(as_completed(futures), 1):
            job = futures[future]
            error = UwcqlError("The cluster cancelled it.") if future.cancelled() else future.exception()
            if result := job.result():
                score = "" if result.score is None else f", score {number(result.score)}"
                mean = number(result.mean_return, margin(confidence_interval(result.returns)))
                news = f"return {mean}{score}, in {result.seconds:.0f} s"
            else:
                failures[job.folder] = first_line(error) if error else "Its worker does not share this folder."
                news = f"failed. {failures[job.folder]}"
            logger.info("[%d/%d] %s: %s", done, len(jobs), job, news)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Stopped. The same command goes on from the last checkpoints.") from None
    return failures
