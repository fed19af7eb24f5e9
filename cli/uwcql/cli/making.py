"""The commands that make data, runs and policy files."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import explained
from uwcql.cli.options import ColumnOption, EnvOption, EpisodesOption, ReferencesOption, column_names
from uwcql.protos import defaults

DeviceOption = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="Where to train.")]


@explained("train")
def demo(
    steps: Annotated[int, Option(help="How many updates to train for.")] = defaults.DEMO_STEPS,
    device: DeviceOption = None,
) -> None:
    """Train, export, serve, evaluate and scrape, on the built-in dataset."""
    from uwcql.trainer.demo import run_demo

    result = run_demo(steps, device)
    print(f"\n{display.evaluation_report(result.evaluation)}\n")
    print(f"The plot of one such episode is {result.plot}\n")
    print(f"Scraped from the server's /metrics:\n{display.uncertainty_metrics(result.scraped_metrics)}\n")
    # `make demo` runs this from an environment that the user's shell has not activated.
    if not shutil.which("uwcql") and (script := Path(sys.prefix, "bin", "activate")).is_file():
        print(f"First: source {shlex.quote(str(script))}")
    print(display.next_command("serve", result.policy_file))


@explained("train")
def train(
    dataset: Annotated[
        str | None,
        Argument(help="A CSV, Parquet, NumPy or HDF5 file, or a Minari dataset. Default: the built-in dataset."),
    ] = None,
    out: Annotated[Path | None, Option(help=f"The run folder. Default: a new one in ./{defaults.RUNS_FOLDER}.")] = None,
    env: EnvOption = None,
    column: ColumnOption = None,
    references: ReferencesOption = None,
    algo: Annotated[
        str | None, Option(metavar="uwcql|cql|td3bc|fisher-brc|bc", help="UWCQL, the default, or a baseline.")
    ] = None,
    preset: Annotated[str | None, Option(metavar="paper", help="UWCQL with its paper's loss and settings.")] = None,
    steps: Annotated[int | None, Option(help="How many updates to make.")] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal weights on one machine.")] = None,
    device: DeviceOption = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings; options override it.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with --out, or with the newest run.")] = False,
) -> None:
    """Train a policy on a dataset."""
    from uwcql.trainer.training import train

    settings = {"env": env, "algo": algo, "preset": preset, "steps": steps, "seed": seed, "device": device}
    run = train(
        dataset, out=out, config=config, resume=resume, columns=column_names(column), references=references, **settings
    )
    print(display.next_command("export", run, *display.env_option(env)))


@explained("train")
def export(
    run: Annotated[Path | None, Argument(help="A run folder. Default: the newest run.")] = None,
    out: Annotated[
        Path | None,
        Option(help=f"The file to write. Default: {defaults.POLICY_FILE}, or {defaults.ACTOR_FILE} with --actor-only."),
    ] = None,
    unfinished: Annotated[bool, Option("--unfinished", help="Accept a run that has steps left.")] = False,
    env: EnvOption = None,
    actor_only: Annotated[
        bool, Option("--actor-only", help="The actor alone, for embedded runtimes: no uncertainty and no alarm.")
    ] = False,
) -> None:
    """Write a run's policy and fault detector to one ONNX file, calibrated and checked."""
    from uwcql.trainer.exporting import export

    path = export(run, out, unfinished, env, actor_only)
    print(f"Wrote {path}. It matches torch in onnxruntime.")
    if actor_only:
        print("Run it in your own ONNX runtime: it takes `observation` and gives `action`.")
    else:
        print(display.next_command("serve", path))


@explained("train")
def calibrate(
    policy: Annotated[Path, Argument(help="A policy file.")],
    dataset: Annotated[str, Argument(help="Healthy episodes: what `serve --record` saved, or any dataset.")],
    out: Annotated[
        Path | None, Option(help=f"The file to write. Default: POLICY{defaults.CALIBRATED_SUFFIX}.onnx.")
    ] = None,
    column: ColumnOption = None,
    include_alarms: Annotated[
        bool, Option("--include-alarms", help="Take recordings with an alarm as healthy too: the alarms were false.")
    ] = False,
) -> None:
    """Write a copy of a policy file whose uncertainty and alarm fit your deployment."""
    from uwcql.trainer.calibrating import calibrate

    path = calibrate(policy, dataset, out, column_names(column), include_alarms)
    print(f"Wrote {path}")
    print(display.next_command("serve", path))


@explained("train")
def collect(
    policy: Annotated[str, Argument(help="A policy file, a server's HOST:PORT, or 'random'.")] = defaults.POLICY_FILE,
    out: Annotated[Path, Option(help="The dataset folder to write.")] = Path(defaults.COLLECTED_DATASET),
    env: EnvOption = None,
    episodes: EpisodesOption = defaults.COLLECTED_EPISODES,
    noise: Annotated[float, Option(help="Gaussian action noise; 1 is half the action range.")] = defaults.ACTION_NOISE,
    seed: Annotated[int, Option(help="Equal seeds give equal datasets.")] = defaults.SEED,
) -> None:
    """Roll a policy, or random actions, into a Minari dataset."""
    from uwcql.trainer.data.collecting import collect

    folder = collect(policy, out, env, episodes, noise, seed)
    print(f"Wrote {folder}")
    print(display.next_command("train", folder, *display.env_option(env)))


@explained("all")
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
