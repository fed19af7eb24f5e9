"""The commands that look at data, runs and policies."""

import dataclasses
import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

from uwcql.cli import display
from uwcql.cli.failures import explained
from uwcql.cli.options import (
    EnvOption,
    EpisodesOption,
    FallbackOption,
    FalseAlarmOption,
    JsonOption,
    ModelOption,
    TargetArgument,
    alarm_options,
)
from uwcql.protos import defaults


@explained("eval")
def evaluate(
    target: TargetArgument = defaults.ADDRESS,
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
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a served policy, or a policy file, on seeded episodes."""
    from uwcql.evaluator import evaluate, open_policy

    # An environment may print, and with --json standard output holds the result alone.
    with (
        redirect_stdout(sys.stderr),
        open_policy(target, model, **alarm_options(false_alarm_rate, fallback_action)) as policy,
    ):
        result = evaluate(policy, episodes, env, seed, fault)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(display.evaluation_report(result))
        print(display.next_command("collect", target, *(("--env", env) if env else ())))
