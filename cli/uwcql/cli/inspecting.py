"""The commands that describe datasets, runs, policies and servers."""

import dataclasses
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import (
    ColumnOption,
    ContinuousOption,
    EnvOption,
    EpisodesOption,
    FaultOption,
    JsonOption,
    ModelOption,
    ReferencesOption,
    RewardOption,
    SeedOption,
    column_names,
)
from uwcql.protos.errors import UwcqlError
from uwcql.support import defaults


@reporting_errors("train")
def inspect(
    targets: Annotated[
        list[str],
        Argument(
            metavar="TARGET",
            help="A dataset or several to read as one, a run folder, a policy file or a server's HOST:PORT.",
        ),
    ],
    env: EnvOption = None,
    column: ColumnOption = None,
    reward: RewardOption = None,
    continuous: ContinuousOption = False,
    references: ReferencesOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Describe a dataset, a run, a policy file or a live server."""
    from uwcql.client import PolicyClient
    from uwcql.client.protocol import is_address
    from uwcql.client.summary import summarize_server
    from uwcql.serving.runtime.summary import summarize_file

    summary: dict[str, Any]
    target, *others = targets
    if others and (alone := [each for each in targets if is_address(each) or _is_policy(each) or _is_run(each)]):
        raise UwcqlError(f"Only datasets can be inspected together. Inspect {alone[0]} by itself.")
    with redirect_stdout(sys.stderr):
        if is_address(target):
            with PolicyClient.from_environment(target, model) as client:
                summary = summarize_server(client)
        elif _is_policy(target):
            summary = summarize_file(target)
        elif _is_run(target):
            from uwcql.trainer.inspection.run_summary import summarize_run
            from uwcql.trainer.runs.folder import RunFolder

            summary = summarize_run(RunFolder(Path(target)))
        else:
            from uwcql.trainer.inspection.dataset_summary import summarize_dataset

            summary = summarize_dataset(targets, env, column_names(column), references, reward, continuous)
    print(json.dumps(summary) if as_json else display.format_facts(summary))


@reporting_errors("train")
def report(
    target: Annotated[
        str | None,
        Argument(help="A run folder, a policy file, a HOST:PORT, or saved `evaluate --json`. Default: the newest run."),
    ] = None,
    out: Annotated[Path, Option(help="The page to write.")] = Path(defaults.REPORT_FILE),
    episodes: EpisodesOption = defaults.EVALUATION_EPISODES,
    env: EnvOption = None,
    seed: SeedOption = defaults.SEED,
    fault: FaultOption = None,
    references: ReferencesOption = None,
    model: ModelOption = None,
) -> None:
    """Write one HTML page: learning curves, returns, and uncertainty along each episode."""
    from uwcql.evaluator import evaluate, open_policy
    from uwcql.evaluator.report.page import read_evaluation, write_report
    from uwcql.support.atomic_files import check_suffix, staged

    check_suffix(out, ".html")
    options: dict[str, Any] = {"episodes": episodes, "env": env, "seed": seed, "fault": fault, "references": references}
    with staged(out) as page:  # first, so that a place that cannot be written costs no episodes
        if target is None or Path(target).is_dir():
            from uwcql.trainer.inspection.run_report import report_run

            report_run(target, page, **options)
        elif target.lower().endswith(".json"):
            write_report(page, Path(target).name, read_evaluation(Path(target)))
        else:
            with open_policy(target, model) as policy:
                write_report(page, Path(target).name, dataclasses.asdict(evaluate(policy, **options)))
    print(f"Wrote {out}")


def _is_policy(target: str) -> bool:
    return target.lower().endswith(".onnx")


def _is_run(target: str) -> bool:
    return Path(target, defaults.RUN_SETTINGS).is_file()
