"""What `inspect` says of a run."""

from typing import Any

from uwcql.protos.card import dataset_return, normalized_score
from uwcql.trainer.algorithms.recipes import used_settings
from uwcql.trainer.runs.folder import DIVERGED, RunFolder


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
        "dataset_return": dataset_return(card),
        "dataset_score": normalized_score(dataset_return(card), card.reference_returns),
        "settings": used_settings(config),
    }
