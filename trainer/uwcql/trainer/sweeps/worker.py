"""Doing one job. As a program, it reads the job from standard input, and reports a failure as its last line."""

import statistics
import sys

from filelock import FileLock

from uwcql.evaluator.environments import import_environment
from uwcql.evaluator.evaluation import environment_for
from uwcql.protos.card import normalized_score
from uwcql.protos.errors import UwcqlError
from uwcql.support.atomic_files import staged
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.sweeps.job import RESULT, Job, Point, Result

# A change in these is no reason to refuse a run.
HOUSEKEEPING = ("log_every", "checkpoint_every", "threads")


def work(job: Job) -> None:
    """A cluster may still be doing this job for a sweep that was stopped, so wait for it."""
    with FileLock(job.folder.with_name(f".{job.folder.name}.lock")):
        if job.result() is None:
            _train_and_score(job)


def _train_and_score(job: Job) -> None:
    # The process that only hands out jobs need not wait for torch.
    from uwcql.trainer.data.loading import describe, load_dataset
    from uwcql.trainer.hardware.cpu import using_threads
    from uwcql.trainer.runs.folder import RunFolder
    from uwcql.trainer.training.starting import changed_settings, train

    run = RunFolder(job.folder)
    env_id = import_environment(job.env) if job.env else job.settings.get("env")
    if run.exists():
        stored, asked = run.config(), parse_config(job.settings | {"env": env_id})
        if name := next((name for name in changed_settings(stored, asked) if name not in HOUSEKEEPING), None):
            raise UwcqlError(
                f"Its run was started with {name} = {getattr(stored, name)!r}, and the sweep now asks for "
                f"{getattr(asked, name)!r}. Change it back, use a new variant or --out, or delete {run.path}."
            )
        train(asked.dataset, out=run.path, resume=True, env=job.env)
    else:
        # Do not train for minutes only to find that there is nothing to score in.
        described = describe(load_dataset(job.settings["dataset"], env_id, job.settings.get("columns")), env_id)
        if not described.environment.id:
            raise UwcqlError("Its data names no environment to score in. Name one with --env.")
        environment_for(described, None)
        train(out=run.path, config=job.settings, env=job.env)
    config, card, checkpoint = run.config(), run.card(), run.checkpoint()
    environment, references = environment_for(card, job.env)
    with using_threads(config.threads):
        returns = run.agent().returns(environment, range(job.evaluation_seed, job.evaluation_seed + job.episodes))
    evaluations = [line for line in run.logged() if "mean_return" in line]
    result = Result(
        request=job.request(),
        seconds=checkpoint.seconds,
        returns=returns,
        mean_return=statistics.fmean(returns),
        score=normalized_score(statistics.fmean(returns), references),
        dataset_return=card.dataset.mean_return,
        dataset_score=normalized_score(card.dataset.mean_return, references),
        curve=[Point(line["seconds"], line["mean_return"], line["normalized_score"]) for line in evaluations],
    )
    with staged(job.folder / RESULT) as path:
        path.write_text(result.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    try:
        work(Job.model_validate_json(sys.stdin.buffer.read()))
    except UwcqlError as error:
        sys.exit(f"\n{error}")
