"""Results as text for a terminal."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uwcql.evaluator import Evaluation
    from uwcql.evaluator.fault_report import FaultReport
    from uwcql.evaluator.success import Success
    from uwcql.trainer.judging.verdicts import Estimate
    from uwcql.trainer.runs.judgement import Judgement


def next_command(*words: object) -> str:
    return f"Next: {shlex.join(['uwcql', *map(str, words)])}"


def option_words(**options: str | None) -> list[str]:
    """The options that have a value, as the words of a command line: `--name`, `value`, and so on."""
    return [word for name, value in options.items() if value for word in (f"--{name}", value)]


def env_option(env: str | None) -> tuple[str, ...]:
    """`--env PACKAGE:ID` for a suggested next command, or nothing if `env` names no package.

    Files never cause an import, so each command must be told the package again.
    """
    return ("--env", env) if env and ":" in env else ()


def evaluation_report(result: Evaluation) -> str:
    from uwcql.evaluator.digits import margin, number, number_format, percent, with_interval
    from uwcql.evaluator.evaluation import HIGH_UNCERTAINTY

    episodes = zip(result.seeds, result.lengths, result.returns, strict=True)
    spread = margin(result.return_interval)
    form = number_format(result.mean_return, spread)
    logged = "" if result.dataset_return is None else f" (dataset: {number(result.dataset_return, spread)})"
    score = "none: no reference returns are known; give them with --references"
    if result.normalized_score is not None:
        beside = "" if result.dataset_score is None else f" (dataset: {number(result.dataset_score)})"
        score = f"{number(result.normalized_score)}{beside}; 0 is random, 100 is expert"
    return "\n".join(
        [
            result.env_id,
            f"{'seed':>6} {'steps':>6} {'return':>10}",
            *(f"{seed:6d} {length:6d} {format(total, form):>10}" for seed, length, total in episodes),
            f"mean return       {with_interval(result.mean_return, result.return_interval)}{logged}",
            f"normalized score  {score}",
            *_success_lines(result.success),
            f"uncertainty       mean {result.mean_uncertainty:.2f}; "
            f"{result.high_uncertainty_share:.1%} of steps above {HIGH_UNCERTAINTY}",
            f"latency           p50 {result.latency_p50_ms:.2f} ms, p99 {result.latency_p99_ms:.2f} ms for one request",
            f"alarms            in {percent(result.alarm_share)} of the episodes",
            *_limit_lines(result.past_limits),
            *(_fault_lines(result.fault) if result.fault else ()),
        ]
    )


def _success_lines(success: Success | None) -> list[str]:
    from uwcql.evaluator.digits import percent

    def share(rate: float, interval: tuple[float, float], when: str) -> str:
        return f"{percent(rate)} {when}, 95% interval {' to '.join(map(percent, interval))}"

    if success is None:
        return []
    return [
        f"success           {share(success.rate, success.interval, 'at the end')}",
        f"                  {share(success.any_step_rate, success.any_step_interval, 'at any step')}",
    ]


def _fault_lines(fault: FaultReport) -> list[str]:
    from uwcql.evaluator.digits import number, percent
    from uwcql.evaluator.fault_report import PROMPT_STEPS

    score = "" if fault.score_lost is None else f", {number(fault.score_lost)} of score"
    lines = ["", f"With the fault {fault.spec}", f"lost              {number(fault.return_lost)} of return{score}"]
    lines += _success_lines(fault.success)
    if fault.alarm_share is None or fault.prompt_alarm_share is None:
        return [*lines, "No episode lasted until the fault. Start it sooner, with step=N."]
    lines.append(
        f"alarms            in {percent(fault.alarm_share)} of the {fault.episodes_reached} episodes that met it, "
        f"{percent(fault.prompt_alarm_share)} within {PROMPT_STEPS} steps"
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
    from uwcql.evaluator.digits import margin, number, span

    values = {
        "the policy": (result.value, result.value_interval),
        "logged behaviour": (result.behaviour_value, result.behaviour_interval),
    }
    return "\n".join(
        [
            _horizon(result),
            *(
                f"{name:18}{number(value, margin(ends))}, likely {span(value, ends)}"
                for name, (value, ends) in values.items()
            ),
            f"support           the model trusts {result.support:.0%} of the policy's steps",
            *_limit_lines(result.past_limits, result.behaviour_past_limits),
            f"verdict           {result.verdict}: {result.reason}",
        ]
    )


def ranking_report(ranked: Sequence[tuple[str, Estimate]]) -> str:
    """Policies' names with their estimates, the best first."""
    from uwcql.evaluator.digits import margin, number, span

    rows = [("", "policy", "value", "likely", "support", "verdict")]
    for rank, (name, each) in enumerate(ranked, 1):
        value, ends = each.value, each.value_interval
        verdict = f"{each.verdict}: {each.reason}"
        rows.append((str(rank), name, number(value, margin(ends)), span(value, ends), f"{each.support:.0%}", verdict))
    value, ends = ranked[0][1].behaviour_value, ranked[0][1].behaviour_interval
    rows.append(("", "logged behaviour", number(value, margin(ends)), span(value, ends), "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (_printable("  ".join(map(str.ljust, row, widths, strict=True)).rstrip()) for row in rows)
    limits = (
        line
        for rank, (_, each) in enumerate(ranked, 1)
        for line in _limit_lines(each.past_limits, each.behaviour_past_limits, f"{rank}: limit ")
    )
    return "\n".join([_horizon(ranked[0][1]), *lines, *limits])


def judgement_report(judgement: Judgement) -> str:
    estimate = judgement.estimate
    kept = [_printable(f"Kept the {judgement.kept} policy: {judgement.why}.")] if judgement.kept else []
    limits = _limit_lines(estimate.past_limits, estimate.behaviour_past_limits, "Limit ")
    return "\n".join([*kept, *limits, f"Verdict against the log: {estimate.verdict}, since {estimate.reason}."])


def _limit_lines(
    shares: Mapping[str, float], logged: Mapping[str, float] | None = None, label: str = f"{'limit':18}"
) -> list[str]:
    """With `logged` shares, the policy's are those of a model."""
    lines = []
    for limit, share in shares.items():
        beside = f" in the model, and in {_small_share(logged[limit])} of the log's" if logged else ""
        lines.append(_printable(f"{label}{limit} is broken in {_small_share(share)} of the steps{beside}"))
    return lines


def _small_share(share: float) -> str:
    return "none" if not share else "under 0.01%" if share < 1e-4 else f"{100 * share:.3g}%"


def _horizon(result: Estimate) -> str:
    return f"Return over {result.horizon} steps" + f", discounted by {result.discount}" * (result.discount < 1)


def format_facts(summary: Mapping[str, Any], indent: str = "") -> str:
    """A nested mapping as indented lines. Control characters become `?`, so a file cannot steer the terminal."""
    lines, width = [], max(map(len, summary), default=0)
    for key, value in summary.items():
        name = f"{indent}{key.replace('_', ' ') if not indent else key}"
        if isinstance(value, Mapping) and any(isinstance(each, Mapping | list | str) for each in value.values()):
            lines += [_printable(name), format_facts(value, indent + "  ")]
        elif key in ("returns", "rewards") and isinstance(value, Mapping) and not indent:
            lines.append(f"{name:{width}}  {_range(value)}")
        elif key == "limits" and value and not indent:
            texts = (f"{each['name']} {each['kind']} {each['value']:.15g}" for each in value)
            lines.append(_printable(f"{name:{width}}  {', '.join(texts)}"))
        elif isinstance(value, list) and key == "warnings":
            lines += [_printable(f"{name:{width}}  {each}") for each in value or ["none"]]
        else:
            lines.append(_printable(f"{name:{len(indent) + width}}  {_brief(value)}"))
    return "\n".join(lines)


def _range(values: Mapping[str, float]) -> str:
    from uwcql.evaluator.digits import number

    width = values["max"] - values["min"]
    return ", ".join(f"{name} {number(value, min(width, abs(value)))}" for name, value in values.items())


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_brief(each)}" for name, each in value.items()) or "-"
    if isinstance(value, list | tuple):
        return ", ".join(map(_brief, value)) or "-"
    return f"{value:.5g}" if isinstance(value, float) else "-" if value in (None, "") else str(value).replace("\n", ",")


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in line)
