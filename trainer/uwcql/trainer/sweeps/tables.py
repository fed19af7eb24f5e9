"""A sweep's results as a Markdown table and as CSV."""

import csv
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from uwcql.trainer.files import staged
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
            numbers = [value if value is None else f"{value:.6g}" for value in values]
            row = [_inert(job.dataset), job.algorithm, job.seed, job.settings["steps"], *numbers, _inert(failure)]
            writer.writerow(row)


def write_markdown(outcomes: list[Outcome], path: Path) -> str:
    cells, algorithms = by_dataset(outcomes), algorithm_names(outcomes)
    rows = [["dataset", "its own score", *map(_escaped, algorithms)], ["---"] * (2 + len(algorithms))]
    for dataset, row in cells.items():
        label, own = _escaped(dataset), ""
        if results := finished(row):
            unscored = results[0].dataset_score is None
            label += " (returns)" * unscored
            own = f"{results[0].dataset_return if unscored else results[0].dataset_score:.1f}"
        rows.append([label, own, *(_cell(row.get(name, [])) for name in algorithms)])
    # One row of means for each set of datasets that some algorithm was given.
    for group in dict.fromkeys(tuple(dataset for dataset in cells if name in cells[dataset]) for name in algorithms):
        if len(group) > 1:
            own = _mean([[result.dataset_score for result in finished(cells[dataset])] for dataset in group])
            scores = ([_scores(cells[dataset].get(name, [])) for dataset in group] for name in algorithms)
            rows.append([f"mean of {len(group)}", own, *map(_mean, scores)])
    times = ([r.seconds for job, r, _ in outcomes if r and job.algorithm == name] for name in algorithms)
    rows.append(["seconds a run", "", *(f"{fmean(seconds):.0f}" if seconds else "" for seconds in times)])

    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += ["", f"Final checkpoints, on {outcomes[0].job.episodes} episodes each. ± is the deviation between seeds."]
    lines += [f"\nFailed: {_escaped(f'{job}. {failure}')}" for job, result, failure in outcomes if not result]
    text = "\n".join(lines) + "\n"
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")
    return text


def _cell(results: list[Result | None]) -> str:
    values = [result.mean_return if result.score is None else result.score for result in results if result]
    if not values:
        return "failed" if results else ""
    spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
    return f"{fmean(values):.1f}{spread}" + (f" ({failed} failed)" if (failed := len(results) - len(values)) else "")


def _scores(results: list[Result | None]) -> list[float | None]:
    return [result.score if result else None for result in results]


def _mean(scores_by_dataset: list[list[float | None]]) -> str:
    """Empty if any score is missing, since leaving it out would flatter the rest."""
    if not all(scores and None not in scores for scores in scores_by_dataset):
        return ""
    return f"{fmean(fmean(score or 0 for score in scores) for scores in scores_by_dataset):.1f}"


def _inert(text: str) -> str:
    """So that no spreadsheet takes it for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.splitlines()))
