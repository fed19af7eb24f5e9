"""The options that several commands have."""

import math
from typing import Annotated, Any

from typer import Option

from uwcql.protos.errors import UwcqlError
from uwcql.support import defaults

EnvOption = Annotated[
    str | None, Option(metavar="ID", help="A Gymnasium id, or PACKAGE:ID to import the package that registers it.")
]
ModelOption = Annotated[str | None, Option(metavar="NAME", help="Which of a server's models. Default: its first.")]
ColumnOption = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME,...", help="A table's own column names, such as obs=angle,speed_* or reward=profit."),
]
RewardOption = Annotated[
    str | None, Option(metavar="FORMULA", help="The reward, from a row's columns, such as '-abs(level - setpoint)'.")
]
ContinuousOption = Annotated[
    bool, Option("--continuous", help="The actions are continuous, though the data shows few levels.")
]
ReferencesOption = Annotated[
    tuple[float, float] | None, Option(metavar="RANDOM EXPERT", help="The returns that score 0 and 100.")
]
FaultOption = Annotated[
    str | None,
    Option(metavar="KIND[:step=N,severity=X,index=N]", help="Run the episodes again with a fault, such as weak-motor."),
]
SeedOption = Annotated[int, Option(help="The first episode's seed; the others count up from it.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
EpisodesOption = Annotated[int, Option(help="How many episodes to run.")]
FALSE_ALARM_HELP = f"The chance of an alarm in 1,000 healthy steps. Default: {defaults.FALSE_ALARM_RATE}."
FALLBACK_HELP = "The action while an alarm is on, as X,Y,... Default: the policy's."


def alarm_options(false_alarm_rate: float | None, fallback_action: str | list[str] | None) -> dict[str, Any]:
    """The alarm options that were given, as keywords for a policy or a server.

    A server's `fallback_action` is a list: of one action alone, or of several, each as MODEL=X,Y,...
    """
    fallback: object = None
    if isinstance(fallback_action, str):
        fallback = _parse_action(fallback_action)
    elif fallback_action:
        named = {
            name.strip(): _parse_action(text) for name, _, text in (each.rpartition("=") for each in fallback_action)
        }
        if len(named) < len(fallback_action) or ("" in named and len(named) > 1):
            raise UwcqlError("Give one fallback action for each model at most, each as MODEL=X,Y,...")
        fallback = named.get("", named)
    options = {"false_alarm_rate": false_alarm_rate, "fallback_action": fallback}
    return {name: value for name, value in options.items() if value is not None}


def _parse_action(action: str) -> list[float]:
    try:
        return [float(value) for value in action.strip("[] ").split(",")]
    except ValueError:
        raise UwcqlError(f"The fallback action must be numbers with commas between, not {action!r}.") from None


def column_names(options: list[str] | None) -> dict[str, list[str]] | None:
    """The `--column ROLE=NAME,...` options as a list of names for each role, or None if there are none."""
    columns: dict[str, list[str]] = {}
    for option in options or ():
        role, equals, names = option.partition("=")
        if not equals:
            raise UwcqlError(f"--column takes ROLE=NAME, such as reward=profit, not {option!r}.")
        columns.setdefault(role, []).extend(names.split(","))
    return columns or None


def max_moves(options: list[str] | None) -> dict[str, float] | None:
    """The `--max-move NAME=X` options by name, or None if there are none. Of two for one name, the less is kept."""
    moves: dict[str, float] = {}
    for option in options or ():
        name, _, number = option.rpartition("=")
        name = name.removesuffix("<").strip()
        try:
            moves[name] = min(float(number), moves.get(name, math.inf))
        except ValueError:
            name = ""
        if not name:
            raise UwcqlError(f"--max-move takes NAME=X, with X a number such as 2.5, not {option!r}.")
    return moves or None
