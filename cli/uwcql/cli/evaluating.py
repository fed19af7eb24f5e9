"""The commands that say how good a policy is."""

import dataclasses
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import (
    FALLBACK_HELP,
    FALSE_ALARM_HELP,
    ColumnOption,
    EnvOption,
    EpisodesOption,
    FaultOption,
    JsonOption,
    ModelOption,
    ReferencesOption,
    RewardOption,
    SeedOption,
    alarm_options,
    column_names,
)
from uwcql.support import defaults


@reporting_errors("eval")
def evaluate(
    target: Annotated[str, Argument(help="A server's HOST:PORT, or a policy file.")] = defaults.ADDRESS,
    episodes: EpisodesOption = defaults.EVALUATION_EPISODES,
    env: EnvOption = None,
    seed: SeedOption = defaults.SEED,
    fault: FaultOption = None,
    references: ReferencesOption = None,
    min_score: Annotated[float | None, Option(help="Exit with status 1 if the normalized score is lower.")] = None,
    video: Annotated[Path | None, Option(help="Film the first episode into this .mp4 or .gif file.")] = None,
    false_alarm_rate: Annotated[float | None, Option(help=FALSE_ALARM_HELP)] = None,
    fallback_action: Annotated[str | None, Option(help=FALLBACK_HELP)] = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a served policy, or a policy file, on seeded episodes."""
    from uwcql.evaluator.evaluation import open_policy, run_episodes, set_up

    # An environment may print, and with --json standard output holds the result alone.
    with (
        redirect_stdout(sys.stderr),
        open_policy(target, model, **alarm_options(false_alarm_rate, fallback_action)) as policy,
    ):
        result = run_episodes(policy, set_up(policy.card, episodes, env, seed, fault, references, min_score), video)
    print(json.dumps(dataclasses.asdict(result)) if as_json else display.evaluation_report(result))
    if min_score is not None:
        result.require_score(min_score)
    if not as_json:
        print(
            display.next_command(
                "report",
                target,
                *display.option_words(env=env, model=model, fault=fault),
                *(("--references", *references) if references else ()),
            )
        )


@reporting_errors("train")
def estimate(
    policies: Annotated[list[Path], Argument(metavar="POLICY...", help="One policy file, or several to rank.")],
    dataset: Annotated[str, Argument(help="Logged data to judge them on.")],
    discount: Annotated[float, Option(help="What a reward counts for, a step later.")] = defaults.ESTIMATE_DISCOUNT,
    steps: Annotated[int, Option(help="How many updates to fit the model for.")] = defaults.ESTIMATE_STEPS,
    seed: Annotated[int, Option(help="Equal seeds give equal estimates on one machine.")] = defaults.ESTIMATE_SEED,
    column: ColumnOption = None,
    reward: RewardOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether policies beat their log, with no simulator."""
    from uwcql.trainer.estimation.estimating import estimate

    results = estimate(policies, dataset, discount, steps, seed, column_names(column), reward)
    ranked = sorted(zip(map(str, policies), results, strict=True), key=lambda pair: -pair[1].value)
    if len(results) == 1:
        print(json.dumps(dataclasses.asdict(results[0])) if as_json else display.estimate_report(results[0]))
    elif as_json:
        rows = [
            {"policy": name, "rank": rank, **dataclasses.asdict(each)} for rank, (name, each) in enumerate(ranked, 1)
        ]
        print(json.dumps({"policies": rows}))
    else:
        print(display.ranking_report(ranked))
