"""What `inspect` and `report` say of a run."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

from uwcql.evaluator import evaluate
from uwcql.evaluator.evaluation import can_run
from uwcql.evaluator.report.page import write_report
from uwcql.protos.card import normalized_score
from uwcql.serving import LocalPolicy
from uwcql.support import defaults
from uwcql.trainer.algorithms.recipes import used_settings
from uwcql.trainer.exporting.from_run import export
from uwcql.trainer.runs.folder import DIVERGED, RunFolder

logger = logging.getLogger(__name__)


def summarize_run(run: RunFolder) -> dict[str, Any]:
    config, card, checkpoint = run.config(), run.card(), run.checkpoint()
    last: dict[str, Any] = next((line for line in reversed(run.logged()) if "mean_return" in line), {})
    state = "finished" if checkpoint.step >= config.steps else "unfinished"
    return {
        "kind": "run",
        "state": "diverged" if (run.path / DIVERGED).exists() else state,
        "algorithm": config.recipe,
        "step": checkpoint.step,
        "steps": config.steps,
        "seconds": checkpoint.seconds,
        "dataset": card.dataset.name,
        "env_id": card.environment.id or None,
        "mean_return": last.get("mean_return"),
        "normalized_score": last.get("normalized_score"),
        "dataset_return": card.dataset.mean_return,
        "dataset_score": normalized_score(card.dataset.mean_return, card.reference_returns),
        "settings": used_settings(config),
    }


def report_run(path: str | Path | None, out: Path, env: str | None = None, **options: Any) -> None:
    """A finished run that has an environment is exported to a temporary file, and evaluated with `options`."""
    run = RunFolder(Path(path)) if path else RunFolder.newest()
    summary, evaluation = summarize_run(run), None
    if summary["state"] == "finished" and (env or can_run(run.card())):
        with tempfile.TemporaryDirectory() as folder:
            policy = LocalPolicy(export(run.path, Path(folder, defaults.POLICY_FILE), env=env))
        evaluation = dataclasses.asdict(evaluate(policy, env=env, **options))
    else:
        reason = "has no environment" if summary["state"] == "finished" else f"is {summary['state']}"
        logger.info("The run %s, so the report has no episodes.", reason)
    write_report(out, run.path.resolve().name, evaluation, summary, run.logged())
