"""Several logs as one, with their columns matched by name."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import positions_of
from uwcql.trainer.data.dataset import STEP_ARRAYS, Dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.log import Log, position_of
from uwcql.trainer.data.remarks import with_their_files
from uwcql.trainer.data.rewards import reward_inputs
from uwcql.trainer.data.wording import first_few

PERIOD_TOLERANCE = 0.05


def joined(logs: dict[str, Log], formula: Formula | None, env_id: str | None) -> Log:
    """The logs end to end, in the columns of the first that names its own. It empties `logs`, to free their memory."""
    first = next((name for name, log in logs.items() if log.rows.observation_names), next(iter(logs)))
    for name in logs:
        logs[name] = _in_columns_of(logs[first], first, logs[name], name)
    model = logs[first]
    copies = _without_copies(logs)
    _check_rewards(logs, formula)
    inputs = [reward_inputs(log, formula) if formula else {} for log in logs.values()]
    parts = [log.rows for log in logs.values()]
    starts = [0, *itertools.accumulate(len(part.rewards) for part in parts)]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in (*STEP_ARRAYS, "episode_lengths", "episode_returns")
    }
    rows = replace(
        model.rows,
        name=parts[0].name + f"-and-{len(parts) - 1}-more" * (len(parts) > 1),
        **arrays,
        **_shared_environment(logs, env_id),
        period=_shared_period(logs),
        is_one_run=_are_one_run([*logs.values()]),
        has_rewards=all(part.has_rewards for part in parts),
    )
    notes = [f"{files}: {note}" for files, note in with_their_files({name: log.notes for name, log in logs.items()})]
    result = Log(
        rows,
        np.concatenate([log.usable for log in logs.values()]),
        model.reward_name,
        (*copies, *notes),
        _place_among({name: log.place for name, log in logs.items()}, starts),
        {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]},
        dict(zip(logs, map(slice, starts, starts[1:], strict=False), strict=True)),
    )
    logs.clear()
    return result


def reordered(rows: Dataset, observations: list[int] | None, actions: list[int] | None) -> Dataset:
    """The dataset with its columns in these orders. None keeps the order."""

    def pick(names: tuple[str, ...], order: list[int]) -> tuple[str, ...]:
        return names and tuple(names[index] for index in order)

    if observations and observations != sorted(observations):
        rows = replace(
            rows,
            observations=rows.observations.take(observations, axis=1),
            next_observations=rows.next_observations.take(observations, axis=1),
            observation_names=pick(rows.observation_names, observations),
            next_observation_names=pick(rows.next_observation_names, observations),
            observation_fields=(),
        )
    if actions and actions != sorted(actions):
        bounds = rows.action_bounds
        rows = replace(
            rows,
            actions=rows.actions.take(actions, axis=1),
            action_names=pick(rows.action_names, actions),
            action_bounds=bounds and (bounds[0][actions], bounds[1][actions]),
        )
    return rows


def periods_agree(period: float, rows: Dataset) -> bool:
    """Whether `rows` may have that period. A few rows tell theirs only roughly, and 0 stands for an unknown one."""
    low, high = sorted([period, rows.period])
    return not low or high <= low * (1 + PERIOD_TOLERANCE + 1 / len(rows.rewards))


def _in_columns_of(model: Log, model_name: str, log: Log, name: str) -> Log:
    orders: list[list[int] | None] = []
    for kind, wanted, present, has_names in (
        ("observations", model.sensor_names(), log.sensor_names(), _names_sensors(model) and _names_sensors(log)),
        ("actions", model.rows.named_actions(), log.rows.named_actions(), bool(log.rows.action_names)),
    ):
        orders.append(positions_of(wanted, present))
        if orders[-1] is not None:
            continue
        if has_names:
            differences = [
                f"only {owner} has {first_few(own, ', ')}"
                for owner, names, others in ((model_name, wanted, present), (name, present, wanted))
                if (own := [each for each in names if position_of(each, others) is None])
            ]
            raise UwcqlError(f"their {kind} differ: {', and '.join(differences)}.")
        if len(wanted) != len(present):
            raise UwcqlError(f"their {kind} differ: {model_name} has {len(wanted)}, and {name} has {len(present)}.")
        note = f"The {kind} are matched by position, as {first_few(wanted, ', ')} with {first_few(present, ', ')}"
        log = replace(log, notes=(*log.notes, note))
    return replace(log, rows=reordered(log.rows, *orders))


def _names_sensors(log: Log) -> bool:
    return bool(log.rows.observation_names or log.rows.observation_fields)


def _without_copies(logs: dict[str, Log]) -> list[str]:
    """Remove each log that repeats another, and say so. Its steps would count twice, and spoil those held out."""
    originals: dict[tuple[int, ...], str] = {}
    notes = []
    for name, log in list(logs.items()):
        checksums = tuple(zlib.crc32(np.ascontiguousarray(getattr(log.rows, array)).data) for array in STEP_ARRAYS)
        if (original := originals.setdefault(checksums, name)) != name:
            notes.append(f"Left out {name}, which has the same steps as {original}")
            del logs[name]
    return notes


def _check_rewards(logs: Mapping[str, Log], formula: Formula | None) -> None:
    if formula is None:
        having = {log.rows.has_rewards: name for name, log in reversed([*logs.items()])}
        if len(having) > 1:
            raise UwcqlError(
                f"{having[True]} has rewards, but {having[False]} has none. "
                "Give a formula for all with --reward, or do without by --column reward=."
            )
        return
    for column in formula.names:
        having = {column in reward_inputs(log, formula): name for name, log in reversed([*logs.items()])}
        if len(having) > 1:
            raise UwcqlError(f"the reward formula uses {column!r}, which {having[True]} has and {having[False]} lacks.")


def _shared_environment(logs: Mapping[str, Log], env_id: str | None) -> dict[str, Any]:
    """The fields of a dataset that tell of its environment."""
    parts = [log.rows for log in logs.values()]
    naming = {name: log.rows for name, log in logs.items() if log.rows.environment.id}
    name, first = next(iter(naming.items()), ("", parts[0]))
    for other, rows in naming.items():
        ours, theirs = (f"{each.environment.id} {each.environment.options_json.strip('{}')}" for each in (first, rows))
        if ours != theirs and not env_id:
            raise UwcqlError(
                f"their environments differ: {name} is of {ours.strip()}, and {other} of {theirs.strip()}. "
                "If they belong together, name the one to use with --env."
            )
    first = next((rows for rows in naming.values() if rows.environment.id == env_id), first)
    bounds = np.array([part.action_bounds for part in parts if part.action_bounds])
    return {
        "environment": first.environment,
        "reference_returns": first.reference_returns,
        "action_bounds": (bounds[:, 0].min(0), bounds[:, 1].max(0)) if len(bounds) == len(parts) else None,
    }


def _are_one_run(logs: Sequence[Log]) -> bool:
    """Files whose clocks or counts all start anew are an episode each."""
    starts = {log.first_time for log in logs}
    return all(log.rows.is_one_run for log in logs) and (len(logs) == 1 or len(starts - {None}) == len(logs))


def _shared_period(logs: Mapping[str, Log]) -> float:
    longest = max(logs, key=lambda name: len(logs[name].usable) * bool(logs[name].rows.period))
    period = logs[longest].rows.period
    for name, log in logs.items():
        if not periods_agree(period, log.rows):
            raise UwcqlError(
                f"their periods differ: {longest} has a step every {period:g}, and {name} every {log.rows.period:g}. "
                "A policy suits one period, so resample one of them."
            )
    return period


def _place_among(places: Mapping[str, Callable[[int], str]], starts: Sequence[int]) -> Callable[[int], str]:
    names = list(places)

    def place(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return f"{places[names[index]](row - starts[index])} of {names[index]}"

    return place
