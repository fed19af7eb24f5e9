"""A sweep's results as a Markdown table and as CSV."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from uwcql.evaluator.digits import number, number_format
from uwcql.support.atomic_files import staged
from uwcql.trainer.sweeps.job import Job, Result

_MEASURES = ("seconds", "mean_return", "score", "dataset_return", "dataset_score")


class Outcome(NamedTuple):
    job: Job
    result: Result | None
    failure: str


# For each dataset and algorithm, each seed's result, or None if it failed.
Cells = dict[str, dict[str, list[Result | None]]]


def by_dataset(outcomes: list[Outcome]) -> Cells:
    cells: Cells = defaultdict(lambda: defaultdict(list))
    for job, result, _ in outcomes:
        cells[job.dataset][job.algorithm].append(result)
    return {dataset: dict(row) for dataset, row in cells.items()}


def algorithm_names(outcomes: list[Outcome]) -> list[str]:
    return list(dict.fromkeys(outcome.job.algorithm for outcome in outcomes))


def finished(row: dict[str, list[Result | None]]) -> list[Result]:
    return [result for results in row.values() for result in results if result]


def write_csv(outcomes: list[Outcome], path: Path) -> None:
    with staged(path) as staging, staging.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["dataset", "algorithm", "seed", "steps", *_MEASURES, "failure"])
        for job, result, failure in outcomes:
            values = [getattr(result, name, None) for name in _MEASURES]
            numbers = [value if value is None else f"{value:.12g}" for value in values]
            row = [
                _spreadsheet_safe(job.dataset),
                job.algorithm,
                job.seed,
                job.settings["steps"],
                *numbers,
                _spreadsheet_safe(failure),
            ]
            writer.writerow(row)


def write_markdown(outcomes: list[Outcome], path: Path) -> str:
    cells, algorithms = by_dataset(outcomes), algorithm_names(outcomes)
    rows = [["dataset", "its own score", *map(_escaped, algorithms)], ["---"] * (2 + len(algorithms))]
    for dataset, row in cells.items():
        label, own = _escaped(dataset), ""
        gap = _width([fmean(values) for results in row.values() if (values := _scores_or_returns(results))])
        if results := finished(row):
            label += " (returns)" * (results[0].score is None)
            own = "" if (mark := results[0].dataset_mark) is None else number(mark, gap)
        rows.append([label, own, *(_cell(row.get(name, []), gap) for name in algorithms)])
    rows += _mean_rows(cells, algorithms)
    columns = [[outcome for outcome in outcomes if outcome.job.algorithm == name] for name in algorithms]
    times = ([result.seconds for _, result, _ in column if result] for column in columns)
    rows.append(["seeds", "", *(str(len({job.seed for job, _, _ in column})) for column in columns)])
    rows.append(["updates", "", *(f"{column[0].job.settings['steps']:,}" for column in columns)])
    rows.append(["seconds a run", "", *(f"{fmean(seconds):.0f}" if seconds else "" for seconds in times)])

    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += [
        "",
        f"Final checkpoints; episodes for each: {outcomes[0].job.episodes}. ± is the deviation between seeds.",
    ]
    lines += [f"\nFailed: {_escaped(f'{job}. {failure}')}" for job, result, failure in outcomes if not result]
    text = "\n".join(lines) + "\n"
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")
    return text


def _mean_rows(cells: Cells, algorithms: list[str]) -> Iterator[list[str]]:
    """Yield a row of mean scores for each set of datasets that some algorithm was given."""
    groups: dict[tuple[str, ...], str] = {}
    for name in algorithms:
        groups.setdefault(tuple(dataset for dataset in cells if name in cells[dataset]), name)
    for group, owner in groups.items():
        own = _mean([[result.dataset_score for result in finished(cells[dataset])] for dataset in group])
        means = [_mean([_scores(cells[dataset].get(name, [])) for dataset in group]) for name in algorithms]
        which = f"all {len(group)}" if len(group) == len(cells) else f"the {len(group)} given to {_escaped(owner)}"
        if len(group) > 1 and any(means):
            yield [f"mean of {which}", own, *means]


def _scores_or_returns(results: list[Result | None]) -> list[float]:
    return [result.mean_return if result.score is None else result.score for result in results if result]


def _width(values: list[float]) -> float:
    return max(values, default=0) - min(values, default=0)


def _cell(results: list[Result | None], gap: float) -> str:
    """The mean and deviation of one algorithm's seeds on one dataset, as text.

    A single seed has no deviation to set its digits, so `gap`, between its row's best and worst, sets them.
    """
    if not (values := _scores_or_returns(results)):
        return "failed" if results else ""
    mean = fmean(values)
    if len(values) > 1:
        form = number_format(mean, stdev(values))
        text = f"{mean:{form}} ± {stdev(values):{form}}"
    else:
        text = number(mean, min(gap, abs(mean)))
    return text + (f" ({failed} failed)" if (failed := len(results) - len(values)) else "")


def _scores(results: list[Result | None]) -> list[float | None]:
    return [result.score if result else None for result in results]


def _mean(scores_by_dataset: list[list[float | None]]) -> str:
    """The mean of the datasets' mean scores, as text. Empty if one is missing, as leaving it out would flatter."""
    if not all(scores and None not in scores for scores in scores_by_dataset):
        return ""
    return number(fmean(fmean(score or 0 for score in scores) for scores in scores_by_dataset))


def _spreadsheet_safe(text: str) -> str:
    """The text, with a `'` before it if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.splitlines()))
