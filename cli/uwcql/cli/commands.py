"""Each command parses, calls one library function and prints. Imports wait until then, to keep `--help` quick."""

import dataclasses
import json
import logging
import os
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import explained
from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

EnvOption = Annotated[
    str | None, Option(metavar="ID", help="A Gymnasium id, or PACKAGE:ID to import the package that registers it.")
]
PortOption = Annotated[int, Option(envvar="UWCQL_PORT", help="The server's gRPC port.")]
EpisodesOption = Annotated[int, Option(help="How many episodes to run.")]
FalseAlarmOption = Annotated[
    float | None,
    Option(
        envvar="UWCQL_FALSE_ALARM_RATE",
        help=f"The chance of an alarm in 1,000 healthy steps. Default: {defaults.FALSE_ALARM_RATE}.",
    ),
]
FallbackOption = Annotated[
    str | None,
    Option(
        envvar="UWCQL_FALLBACK_ACTION",
        metavar="X,Y,...",
        help="The action while an alarm is on. Default: the policy's.",
    ),
]


def _alarm_options(false_alarm_rate: float | None, fallback_action: str | None) -> dict[str, Any]:
    """Those that were given."""
    try:
        fallback = (
            None if fallback_action is None else [float(value) for value in fallback_action.strip("[] ").split(",")]
        )
    except ValueError:
        raise UwcqlError(f"The fallback action must be numbers with commas between, not {fallback_action!r}.") from None
    options = {"false_alarm_rate": false_alarm_rate, "fallback_action": fallback}
    return {name: value for name, value in options.items() if value is not None}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("uwcql"))
        raise typer.Exit


@app.callback()
def _set_up(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train a policy offline, serve it over gRPC, and get an uncertainty score with every action."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own log would repeat our errors
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C, cleaning up
    logging.basicConfig(format="%(message)s")
    logging.getLogger("uwcql").setLevel(logging.INFO)


@app.command()
@explained("train")
def demo(steps: Annotated[int, Option(help="How many updates to train for.")] = defaults.DEMO_STEPS) -> None:
    """Train, export, serve, evaluate and scrape, on the built-in dataset."""
    from uwcql.trainer.demo import run_demo

    result = run_demo(steps)
    print(f"\n{display.evaluation_report(result.evaluation)}\n")
    print(f"The plot of one such episode is {result.plot}\n")
    print(f"Scraped from the server's /metrics:\n{display.uncertainty_metrics(result.scraped_metrics)}\n")
    print(display.next_command("serve", result.policy_file))


@app.command()
@explained("train")
def train(
    dataset: Annotated[
        str | None, Argument(help="A D4RL file, a Minari folder or a Minari id. Default: the built-in dataset.")
    ] = None,
    out: Annotated[Path | None, Option(help=f"The run folder. Default: a new one in ./{defaults.RUNS_FOLDER}.")] = None,
    env: EnvOption = None,
    algo: Annotated[
        str | None, Option(metavar="uwcql|cql|td3bc|fisher-brc|bc", help="UWCQL, the default, or a baseline.")
    ] = None,
    preset: Annotated[str | None, Option(metavar="paper", help="UWCQL with its paper's loss and settings.")] = None,
    steps: Annotated[int | None, Option(help="How many updates to make.")] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal weights on one machine.")] = None,
    device: Annotated[str | None, Option(metavar="auto|cpu|cuda", help="Where to train.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings; options override it.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with --out, or with the newest run.")] = False,
) -> None:
    """Train a policy on a dataset."""
    from uwcql.trainer.training import train

    settings = {"env": env, "algo": algo, "preset": preset, "steps": steps, "seed": seed, "device": device}
    run = train(dataset, out=out, config=config, resume=resume, **settings)
    print(display.next_command("export", run, *display.env_option(env)))


@app.command()
@explained("train")
def export(
    run: Annotated[Path | None, Argument(help="A run folder. Default: the newest run.")] = None,
    out: Annotated[Path, Option(help="The policy file to write.")] = Path(defaults.POLICY_FILE),
    unfinished: Annotated[bool, Option("--unfinished", help="Accept a run that has steps left.")] = False,
    env: EnvOption = None,
) -> None:
    """Write a run's policy and fault detector to one ONNX file, calibrated and checked."""
    from uwcql.trainer.exporting import export

    path = export(run, out, unfinished, env)
    print(f"Wrote {path}. It matches torch in onnxruntime.")
    print(display.next_command("serve", path))


@app.command()
@explained("train")
def calibrate(
    policy: Annotated[Path, Argument(help="A policy file.")],
    dataset: Annotated[str, Argument(help="Healthy episodes: a folder from `serve --record`, or any dataset.")],
    out: Annotated[
        Path | None, Option(help=f"The file to write. Default: POLICY{defaults.CALIBRATED_SUFFIX}.onnx.")
    ] = None,
) -> None:
    """Write a copy of a policy file whose uncertainty and alarm fit your deployment."""
    from uwcql.trainer.calibrating import calibrate

    path = calibrate(policy, dataset, out)
    print(f"Wrote {path}")
    print(display.next_command("serve", path))


@app.command()
@explained()
def serve(
    policy: Annotated[Path, Argument(envvar="UWCQL_POLICY", help="A policy file.")] = Path(defaults.POLICY_FILE),
    host: Annotated[str, Option(envvar="UWCQL_HOST", help="The address to listen on.")] = defaults.HOST,
    port: PortOption = defaults.PORT,
    metrics_port: Annotated[int, Option(envvar="UWCQL_METRICS_PORT", help="For Prometheus.")] = defaults.METRICS_PORT,
    false_alarm_rate: FalseAlarmOption = None,
    fallback_action: FallbackOption = None,
    record: Annotated[Path | None, Option(envvar="UWCQL_RECORD", help="Save episodes here, for `calibrate`.")] = None,
) -> None:
    """Serve a policy over gRPC, with Prometheus metrics, until Ctrl-C or SIGTERM. Port 0 picks a free port."""
    from uwcql.serving import PolicyServer

    with (
        PolicyServer(
            policy, host, port, metrics_port, record=record, **_alarm_options(false_alarm_rate, fallback_action)
        ) as server,
        suppress(KeyboardInterrupt),
    ):
        print(f"Serving {policy} on {server.address}, with metrics at {server.metrics_url}")
        print(display.next_command("evaluate", server.address), flush=True)
        while True:
            time.sleep(1)  # not for ever: a signal that lands on another thread is handled only when this one wakes


@app.command()
@explained("eval")
def evaluate(
    target: Annotated[str, Argument(help="A server's HOST:PORT, or a policy file.")] = defaults.ADDRESS,
    episodes: EpisodesOption = defaults.EVALUATION_EPISODES,
    env: EnvOption = None,
    seed: Annotated[int, Option(help="The first episode's seed; the others count up from it.")] = defaults.SEED,
    fault: Annotated[
        str | None,
        Option(
            metavar="KIND[:step=N,severity=X,index=N]", help="Run the episodes again with a fault, such as weak-motor."
        ),
    ] = None,
    false_alarm_rate: FalseAlarmOption = None,
    fallback_action: FallbackOption = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a served policy, or a policy file, on seeded episodes."""
    from uwcql.evaluator import evaluate, open_policy

    # An environment may print, and with --json standard output holds the result alone.
    with (
        redirect_stdout(sys.stderr),
        open_policy(target, **_alarm_options(false_alarm_rate, fallback_action)) as policy,
    ):
        result = evaluate(policy, episodes, env, seed, fault)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(display.evaluation_report(result))
        print(display.next_command("collect", target, *(("--env", env) if env else ())))


@app.command()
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


@app.command()
@explained("all")
def sweep(
    plan: Annotated[Path, Argument(help="A TOML file that lists datasets, algorithms and seeds.")],
    out: Annotated[
        Path | None, Option(help=f"The folder for runs and tables. Default: ./{defaults.SWEEPS_FOLDER}/PLAN.")
    ] = None,
    data: Annotated[Path, Option(help="The folder that the plan's dataset paths start from.")] = Path(),
    env: EnvOption = None,
    workers: Annotated[int | None, Option(help="How many local runs at a time. Default: one for each core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="HOST:PORT", help="Run on this Dask cluster.")] = None,
) -> None:
    """Train and score datasets x algorithms x seeds. Run it again to finish what is left."""
    from uwcql.trainer.sweeps.running import sweep

    result = sweep(plan, out, data=data, env=env, workers=workers, scheduler=scheduler)
    print(f"{result.table}\nThe table, its CSV and the learning curves are in {result.folder}")
    result.check_complete()
    print(display.next_command("export", result.outcomes[0].job.folder))


@app.command()
@explained()
def health(
    address: Annotated[str | None, Argument(help="The server's HOST:PORT. Default: this machine, at --port.")] = None,
    port: PortOption = defaults.PORT,
) -> None:
    """Exit with 0 if a server reports that it is serving, and with 1 if not."""
    from uwcql.client import PolicyClient

    with PolicyClient(address or f"{defaults.HOST}:{port}") as client:
        client.check_health()
    print("SERVING")
