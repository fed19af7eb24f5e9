"""The commands that train: on one dataset, on many, or as a demo."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import (
    ColumnOption,
    ContinuousOption,
    EnvOption,
    ReferencesOption,
    RewardOption,
    column_names,
    max_moves,
)
from uwcql.support import defaults
from uwcql.trainer.algorithms import ALGOS, PRESETS

DeviceOption = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="Where to train.")]


@reporting_errors("train")
def demo(
    steps: Annotated[int, Option(help="How many updates to train for.")] = defaults.DEMO_STEPS,
    device: DeviceOption = None,
) -> None:
    """Train, export, serve, evaluate and scrape, on the built-in dataset."""
    from uwcql.trainer.demo.running import run_demo

    result = run_demo(steps, device)
    _print_judgement(result.policy_file.parent)
    print(f"\n{display.evaluation_report(result.evaluation)}\n")
    print(f"The plot of one such episode is {result.plot}\n")
    print(f"Scraped from the server's /metrics:\n{display.uncertainty_metrics(result.scraped_metrics)}\n")
    # `make demo` runs this from an environment that the user's shell has not activated.
    if not shutil.which("uwcql") and (script := Path(sys.prefix, "bin", "activate")).is_file():
        print(f"First: source {shlex.quote(str(script))}")
    print(display.next_command("serve", result.policy_file))


@reporting_errors("train")
def train(
    dataset: Annotated[
        list[str] | None,
        Argument(help="CSV, Parquet, NumPy or HDF5 files, or Minari or LeRobot datasets. Default: the built-in one."),
    ] = None,
    out: Annotated[Path | None, Option(help=f"The run folder. Default: a new one in ./{defaults.RUNS_FOLDER}.")] = None,
    env: EnvOption = None,
    column: ColumnOption = None,
    reward: RewardOption = None,
    continuous: ContinuousOption = False,
    history: Annotated[
        str | None, Option(metavar="N|auto", help="How many past steps the policy sees. Default: auto, from the data.")
    ] = None,
    limit: Annotated[
        list[str] | None,
        Option(metavar="'NAME<=X'", help="Keep an observation or an action at most, or with >= at least, at X."),
    ] = None,
    max_move: Annotated[
        list[str] | None, Option(metavar="NAME=X", help="The most that an action may change in a step.")
    ] = None,
    references: ReferencesOption = None,
    algo: Annotated[str | None, Option(metavar="|".join(ALGOS), help="UWCQL, the default, or a baseline.")] = None,
    preset: Annotated[
        str | None, Option(metavar="|".join(PRESETS), help="UWCQL with its paper's loss and settings.")
    ] = None,
    steps: Annotated[int | None, Option(help="How many updates to make. The dynamics model's follow.")] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal weights on one machine.")] = None,
    device: DeviceOption = None,
    config: Annotated[
        list[Path] | None, Option(help="A TOML file of settings, or a policy file to train like. Options override it.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with --out, or with the newest run.")] = False,
) -> None:
    """Train a policy on a dataset, or on several as one."""
    from uwcql.trainer.training.starting import train

    settings: dict[str, Any] = {
        "env": env,
        "algo": algo,
        "preset": preset,
        "steps": steps,
        "seed": seed,
        "device": device,
    }
    settings |= {"reward": reward, "continuous": continuous or None, "history": history}
    settings |= {"limits": limit or None, "max_moves": max_moves(max_move)}
    run = train(
        dataset or None,
        out=out,
        config=config,
        resume=resume,
        columns=column_names(column),
        references=references,
        **settings,
    )
    _print_judgement(run)
    print(display.next_command("export", run, *display.env_option(env)))


@reporting_errors("all")
def sweep(
    plan: Annotated[Path, Argument(help="A TOML file that lists datasets, algorithms and seeds.")],
    out: Annotated[
        Path | None, Option(help=f"The folder for runs and tables. Default: ./{defaults.SWEEPS_FOLDER}/PLAN.")
    ] = None,
    data: Annotated[Path, Option(help="The folder that the plan's dataset paths start from.")] = Path(),
    env: EnvOption = None,
    workers: Annotated[
        int | None, Option(help="How many local runs at a time. Default: one for each GPU, or else each core.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="HOST:PORT", help="Run on this Dask cluster.")] = None,
) -> None:
    """Train and score datasets x algorithms x seeds. Run it again to finish what is left."""
    from uwcql.trainer.sweeps.running import sweep

    result = sweep(plan, out, data=data, env=env, workers=workers, scheduler=scheduler)
    print(f"{result.table}\nThe table, its CSV and the learning curves are in {result.folder}")
    result.check_complete()
    print(display.next_command("export", result.outcomes[0].job.folder))


def _print_judgement(run: Path) -> None:
    from uwcql.trainer.runs.folder import RunFolder
    from uwcql.trainer.runs.judgement import Judgement

    if judgement := Judgement.of(RunFolder(run)):
        print(display.judgement_report(judgement))
