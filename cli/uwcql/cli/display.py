"""Results as text for a terminal."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uwcql.evaluator import Evaluation
    from uwcql.evaluator.fault_report import FaultReport


def next_command(*words: object) -> str:
    return f"Next: {shlex.join(['uwcql', *map(str, words)])}"


def env_option(env: str | None) -> tuple[str, ...]:
    """Files never cause an import, so a next command must be told the package again."""
    return ("--env", env) if env and ":" in env else ()


def evaluation_report(result: Evaluation) -> str:
    from uwcql.evaluator.evaluation import HIGH_UNCERTAINTY

    episodes = zip(result.seeds, result.lengths, result.returns, strict=True)
    interval = ", 95% interval {:.1f} to {:.1f}".format(*result.return_interval) if result.return_interval else ""
    score = "none: this environment has no reference returns"
    if result.normalized_score is not None:
        beside = "" if result.dataset_score is None else f" (dataset: {result.dataset_score:.1f})"
        score = f"{result.normalized_score:.1f}{beside}; 0 is random, 100 is expert"
    return "\n".join(
        [
            result.env_id,
            f"{'seed':>6} {'steps':>6} {'return':>10}",
            *(f"{seed:6d} {length:6d} {total:10.1f}" for seed, length, total in episodes),
            f"mean return       {result.mean_return:.1f}{interval} (dataset: {result.dataset_return:.1f})",
            f"normalized score  {score}",
            f"uncertainty       mean {result.mean_uncertainty:.2f}; "
            f"{result.high_uncertainty_share:.1%} of steps above {HIGH_UNCERTAINTY}",
            f"latency           p50 {result.latency_p50_ms:.2f} ms, p99 {result.latency_p99_ms:.2f} ms for one request",
            f"alarms            in {result.alarm_share:.0%} of the episodes",
            *(_fault_lines(result.fault) if result.fault else ()),
        ]
    )


def _fault_lines(fault: FaultReport) -> list[str]:
    from uwcql.evaluator.fault_report import PROMPT_STEPS

    score = "" if fault.score_lost is None else f", {fault.score_lost:.1f} of score"
    lines = ["", f"With the fault {fault.spec}", f"lost              {fault.return_lost:.1f} of return{score}"]
    if fault.alarm_share is None:
        return [*lines, "No episode lasted until the fault. Start it sooner, with step=N."]
    lines.append(
        f"alarms            in {fault.alarm_share:.0%} of the {fault.episodes_reached} episodes that met it, "
        f"{fault.prompt_alarm_share:.0%} within {PROMPT_STEPS} steps"
    )
    if fault.median_delay is not None:
        lines.append(f"delay             median {fault.median_delay:g} steps")
        lines.append(f"most out of line  {', '.join(f'{name} ({count})' for name, count in fault.suspects.items())}")
    return lines


def uncertainty_metrics(scraped: str) -> str:
    """The lines of a Prometheus scrape that are about uncertainty."""
    wanted = (
        "uwcql_decisions_total",
        "uwcql_alarms_total",
        "uwcql_uncertainty_",
        "uwcql_novelty_sum",
        "uwcql_q_variance_sum",
    )
    return "\n".join(line for line in scraped.splitlines() if line.startswith(wanted))
