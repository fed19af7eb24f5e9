"""The commands that write policy files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import ColumnOption, EnvOption, column_names
from uwcql.support import defaults


@reporting_errors("train")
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
    from uwcql.trainer.exporting.from_run import export

    path = export(run, out, unfinished, env, actor_only)
    print(f"Wrote {path}. It matches torch in onnxruntime.")
    if actor_only:
        print("Run it in your own ONNX runtime: `observation` gives `action`. With a history, carry `memory` too.")
    else:
        print(display.next_command("serve", path))


@reporting_errors("train")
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
    from uwcql.trainer.exporting.recalibrating import calibrate

    path = calibrate(policy, dataset, out, column_names(column), include_alarms)
    print(f"Wrote {path}")
    print(display.next_command("serve", path))
