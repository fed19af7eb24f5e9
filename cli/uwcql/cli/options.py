"""The options that several commands have."""

from typing import Annotated, Any

from typer import Argument, Option

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError

EnvOption = Annotated[
    str | None, Option(metavar="ID", help="A Gymnasium id, or PACKAGE:ID to import the package that registers it.")
]
TargetArgument = Annotated[str, Argument(help="A server's HOST:PORT, or a policy file.")]
ModelOption = Annotated[str | None, Option(metavar="NAME", help="Which of a server's models. Default: its first.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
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


def alarm_options(false_alarm_rate: float | None, fallback_action: str | None) -> dict[str, Any]:
    """Those that were given."""
    try:
        fallback = (
            None if fallback_action is None else [float(value) for value in fallback_action.strip("[] ").split(",")]
        )
    except ValueError:
        raise UwcqlError(f"The fallback action must be numbers with commas between, not {fallback_action!r}.") from None
    options = {"false_alarm_rate": false_alarm_rate, "fallback_action": fallback}
    return {name: value for name, value in options.items() if value is not None}
