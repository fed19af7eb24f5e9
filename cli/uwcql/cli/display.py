"""Results as text for a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uwcql.evaluator import Evaluation
    from uwcql.evaluator.fault_report import FaultReport
    from uwcql.trainer.estimation.estimating import Estimate


def next_command(*words: object) -> str:
    return f"Next: {shlex.join(['uwcql', *map(str, words)])}"


def given(**options: str | None) -> list[str]:
    return [word for name, value in options.items() if value for word in (f"--{name}", value)]


def env_option(env: str | None) -> tuple[str, ...]:
    """Files never cause an import, so a next command must be told the package again."""
    return ("--env", env) if env and ":" in env else ()


def evaluation_report(result: Evaluation) -> str:
    from uwcql.evaluator.evaluation import HIGH_UNCERTAINTY

    episodes = zip(result.seeds, result.lengths, result.returns, strict=True)
    interval = ", 95% interval {:.1f} to {:.1f}".format(*result.return_interval) if result.return_interval else ""
    score = "none: no reference returns are known; give them with --references"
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


def estimate_report(result: Estimate) -> str:
    def value(mean: float, interval: tuple[float, float]) -> str:
        return "{:.4g}, 95% interval {:.4g} to {:.4g}".format(mean, *interval)

    return "\n".join(
        [
            f"Value over {result.horizon} steps, discounted by {result.discount}",
            f"the policy        {value(result.value, result.value_interval)}",
            f"logged behaviour  {value(result.behaviour_value, result.behaviour_interval)}",
            f"support           {result.support:.0%} of the policy's actions are like the data's (the data's own: 95%)",
            "The interval leaves out the error of guessing at unseen actions."
            if result.is_supported
            else "Do not rely on this value: with so little support it is often far too high.",
        ]
    )


def facts(summary: Mapping[str, Any], indent: str = "") -> str:
    """Nested facts as indented lines. Text from a file cannot steer the terminal."""
    lines, width = [], max(map(len, summary), default=0)
    for key, value in summary.items():
        name = f"{indent}{key.replace('_', ' ') if not indent else key}"
        if isinstance(value, Mapping) and any(isinstance(each, Mapping | list | str) for each in value.values()):
            lines += [_printable(name), facts(value, indent + "  ")]
        elif isinstance(value, list) and key == "warnings":
            lines += [_printable(f"{name:{width}}  {each}") for each in value or ["none"]]
        else:
            lines.append(_printable(f"{name:{len(indent) + width}}  {_brief(value)}"))
    return "\n".join(lines)


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_brief(each)}" for name, each in value.items()) or "-"
    if isinstance(value, list | tuple):
        return ", ".join(map(_brief, value)) or "-"
    return f"{value:.5g}" if isinstance(value, float) else "-" if value in (None, "") else str(value)


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in line)
