"""`report` on a run: its learning curves, and episodes of its policy."""

import dataclasses
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from uwcql.evaluator import evaluate
from uwcql.evaluator.evaluation import can_run, set_up
from uwcql.evaluator.report.page import write_report
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.serving import LocalPolicy
from uwcql.support import defaults
from uwcql.trainer.exporting.from_run import OWN_ROLLOUTS, export
from uwcql.trainer.inspection.run_summary import summarize_run
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.judgement import Judgement
from uwcql.trainer.runs.last_export import export_name

logger = logging.getLogger(__name__)


def report_run(
    path: str | Path | None,
    out: Path,
    episodes: int = defaults.EVALUATION_EPISODES,
    env: str | None = None,
    seed: int = defaults.SEED,
    fault: str | None = None,
    references: tuple[float, float] | None = None,
) -> None:
    """Write the page of a run, or of the newest. If it is finished and has an environment, it is evaluated too."""
    run = RunFolder(Path(path)) if path else RunFolder.newest()
    summary, card, evaluation = summarize_run(run), run.card(), None
    # First, so that a mistake in the options costs no export.
    setup = set_up(card, episodes, env, seed, fault, references) if env or can_run(card) else None
    if summary["state"] == "finished" and setup:
        policy = _last_export(run, setup.environment) or _new_export(run, env)
        evaluation = dataclasses.asdict(evaluate(policy, episodes, env, seed, fault=fault, references=references))
    else:
        reason = "has no environment" if summary["state"] == "finished" else f"is {summary['state']}"
        logger.info("The run %s, so the report has no episodes.", reason)
    judgement = Judgement.of(run)
    judged = judgement.model_dump() if judgement else None
    write_report(out, run.path.resolve().name, evaluation, summary, run.logged(), judged)


def _last_export(run: RunFolder, environment: Environment) -> LocalPolicy | None:
    """The copy that `export` left of the run as it is now, if that was calibrated in this environment."""
    with suppress(UwcqlError, OSError):  # there is none, or it is damaged
        policy = LocalPolicy(run.path / export_name(run))
        # The environment may have been missing where the run was exported, which then calibrated on the dataset.
        has_rollouts = policy.card.uncertainty.calibrated_on.startswith(OWN_ROLLOUTS)
        if policy.card.environment == environment and (has_rollouts or not run.config().calibration_steps):
            return policy
    return None


def _new_export(run: RunFolder, env: str | None) -> LocalPolicy:
    with tempfile.TemporaryDirectory() as folder:
        return LocalPolicy(export(run.path, Path(folder, defaults.POLICY_FILE), env=env))
