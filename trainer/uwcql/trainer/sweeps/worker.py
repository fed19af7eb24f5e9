"""Doing one job. As a program, it reads the job from standard input, and reports a failure as its last line."""

import statistics
import sys

from filelock import FileLock

from uwcql.evaluator.environments import import_environment
from uwcql.evaluator.evaluation import environment_for
from uwcql.protos.card import dataset_return, normalized_score
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.support.atomic_files import staged
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.sweeps.job import RESULT, Job, Point, Result

# A change in these settings is no reason to refuse a run.
HOUSEKEEPING = ("log_every", "checkpoint_every", "threads")


def work(job: Job) -> None:
    """Train and score, unless that is done. The lock waits for a cluster that is still at it for a stopped sweep."""
    with FileLock(job.folder.with_name(f".{job.folder.name}.lock")):
        if job.result() is None:
            _train_and_score(job)


def _train_and_score(job: Job) -> None:
    # The process that only hands out jobs need not wait for the readers and TensorBoard.
    from uwcql.trainer.hardware.cpu import using_threads
    from uwcql.trainer.runs.folder import RunFolder
    from uwcql.trainer.settings.giving import given_settings
    from uwcql.trainer.training.starting import changed_settings, start_run, train

    run = RunFolder(job.folder)
    env_id = import_environment(job.env) if job.env else job.settings.get("env")
    if run.exists():
        stored, asked = run.config(), parse_config(job.settings | {"env": env_id})
        changed = changed_settings(stored, asked)
        changed += ["history"] * (asked.history == "auto" and run.card().training.history_was_given)
        if name := next((name for name in changed if name not in HOUSEKEEPING), None):
            raise UwcqlError(
                f"Its run was started with {name} = {getattr(stored, name)!r}, and the sweep now asks for "
                f"{getattr(asked, name)!r}. Change it back, use a new variant or --out, or delete {run.path}."
            )
        train(asked.dataset, out=run.path, resume=True, env=job.env)
    else:
        start_run(run, given_settings(job.settings, {"env": job.env}), typed_env=job.env, check_card=_check_scorable)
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
        dataset_return=dataset_return(card),
        dataset_score=normalized_score(dataset_return(card), references),
        curve=[Point(line["seconds"], line["mean_return"], line["normalized_score"]) for line in evaluations],
    )
    with staged(job.folder / RESULT) as path:
        path.write_text(result.model_dump_json(), encoding="utf-8")


def _check_scorable(card: ModelCard) -> None:
    """So as not to train for minutes, only to find that there is nothing to score in."""
    if not card.environment.id:
        raise UwcqlError("Its data names no environment to score in. Name one with --env.")
    environment_for(card, None)


if __name__ == "__main__":
    try:
        work(Job.model_validate_json(sys.stdin.buffer.read()))
    except UwcqlError as error:
        sys.exit(f"\n{error}")
