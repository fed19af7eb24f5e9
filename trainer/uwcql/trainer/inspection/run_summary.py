"""What `inspect` says of a run."""

import dataclasses
from typing import Any

from uwcql.protos.card import dataset_return, normalized_score
from uwcql.trainer.algorithms.recipes import used_settings
from uwcql.trainer.runs.folder import DIVERGED, RunFolder
from uwcql.trainer.runs.judgement import Judgement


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
        **_judged(Judgement.of(run)),
        "settings": used_settings(config),
    }


def _judged(judgement: Judgement | None) -> dict[str, Any]:
    if judgement is None:
        return dict.fromkeys(("kept", "kept_because", "estimate", "dynamics_model"))
    check = judgement.check
    return {
        "kept": judgement.kept,
        "kept_because": judgement.why,
        "estimate": dataclasses.asdict(judgement.estimate),
        "dynamics_model": {
            "check": f"failed: {check.failure}" if check.failure else "passed",
            "checked_steps": check.steps,
            "first_error": check.errors[0] if check.steps else None,
            "last_error": check.errors[-1] if check.steps else None,
            "last_naive_error": check.naive_errors[-1] if check.steps else None,
            "reward_bias": check.reward_bias if check.steps else None,
            "roughness": check.roughness,
        },
    }
