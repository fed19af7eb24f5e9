"""What `inspect` says of a dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from uwcql.evaluator.environments import import_environment
from uwcql.protos.card import normalized_score
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats
from uwcql.trainer.data.columns import Columns, checked_columns
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.glitches import plausible_range
from uwcql.trainer.data.loading import Source, describe, load_and_report
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.reductions import by_column, extremes
from uwcql.trainer.data.wording import first_few

FEW_TRANSITIONS = 5000
_FIRST_LOOK_ROWS = 1000


def summarize_dataset(
    source: Source,
    env: str | None = None,
    columns: Columns | None = None,
    references: tuple[float, float] | None = None,
    reward: str | None = None,
    continuous: bool = False,
) -> dict[str, Any]:
    env_id = import_environment(env) if env else None
    dataset, notes = load_and_report(source, Reading(env_id, checked_columns(columns or {}), reward, continuous))
    card = describe(dataset, env_id, references)
    has_rewards = dataset.has_rewards
    # An environment's reference returns are of its own reward, and say nothing of a formula's.
    score = normalized_score(card.dataset.mean_return, card.reference_returns) if references or not reward else None
    ranges = {
        "observations": _ranges(dataset.observations, card.observation_names),
        "actions": _ranges(dataset.actions, dataset.named_actions()),
    }
    return {
        "kind": "dataset",
        "name": dataset.name,
        "env_id": card.environment.id or None,
        "transitions": card.dataset.transitions,
        "episodes": card.dataset.episodes,
        "terminals": card.dataset.terminals,
        "observation_size": card.observation_size,
        "action_size": card.action_size,
        "period": dataset.period or None,
        "mean_return": card.dataset.mean_return if has_rewards else None,
        "normalized_score": score if has_rewards else None,
        "returns": _spread(dataset.episode_returns[dataset.whole_episodes()]) if has_rewards else None,
        "lengths": _spread(dataset.episode_lengths),
        "rewards": _spread(dataset.rewards) if has_rewards else None,
        **ranges,
        "warnings": [*notes, *_suspicions(dataset, card, ranges["observations"], ranges["actions"])],
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    return {"min": float(values.min()), "median": float(np.median(values)), "max": float(values.max())}


def _ranges(rows: Floats, names: Sequence[str]) -> dict[str, dict[str, float]]:
    (lows, highs), means = extremes(rows), by_column(np.add, rows, np.float64) / len(rows)
    columns = zip(names, lows.tolist(), means.tolist(), highs.tolist(), strict=True)
    return {name: {"min": low, "mean": mean, "max": high} for name, low, mean, high in columns}


def _always_rises(dataset: Dataset, column: int) -> bool:
    return all(
        ((dataset.next_observations[rows, column] > dataset.observations[rows, column]) | dataset.terminals[rows]).all()
        for rows in (slice(_FIRST_LOOK_ROWS), slice(None))  # the first few settle it for nearly every sensor
    )


def _suspicions(
    dataset: Dataset, card: ModelCard, observations: dict[str, Any], actions: dict[str, Any]
) -> Iterator[str]:
    def about(problem: str, names: Sequence[str]) -> Iterator[str]:
        if names:
            yield f"{problem}: {first_few(names, ', ')}"

    columns = observations | actions
    yield from about(
        "These columns never change", [name for name, each in columns.items() if each["min"] == each["max"]]
    )
    for kind, ranges, values in (
        ("sensors have a few readings", observations, dataset.observations),
        ("actions have a few values", actions, dataset.actions),
    ):
        outside = zip(ranges.items(), *plausible_range(values), strict=True)
        glitchy = [name for (name, each), low, high in outside if each["min"] < low or each["max"] > high]
        yield from about(f"These {kind} far from the rest, which may be glitches", glitchy)
    bounded = zip(actions.items(), card.action_low, card.action_high, strict=True)
    clipped = [name for (name, each), low, high in bounded if each["min"] < low or each["max"] > high]
    yield from about("These actions pass their bounds, and will be clipped", clipped)
    yield from about(
        "These sensors rise at every step, like a clock",
        [name for column, name in enumerate(observations) if _always_rises(dataset, column)],
    )
    alike: dict[tuple[float, ...], list[str]] = {}
    for name, each in columns.items():
        alike.setdefault((each["min"], float(np.float32(each["mean"])), each["max"]), []).append(name)
    for (low, _, high), names in alike.items():
        yield from about("These columns seem to be copies", names if len(names) > 1 and low < high else [])
    if not dataset.has_rewards:
        yield (
            "There is no reward, which training needs unless it is --algo bc. "
            "Name its column with --column reward=NAME, or give a formula with --reward"
        )
    elif dataset.rewards.min() == dataset.rewards.max() and not card.dataset.terminals:
        yield "Every reward is the same and no episode terminates, so no action is better than another"
    if fragments := int((~dataset.whole_episodes()).sum()):
        yield f"{fragments} episodes are cut off early, and are left out of the returns"
    if card.dataset.transitions < FEW_TRANSITIONS:
        yield f"There are fewer than {FEW_TRANSITIONS:,} transitions, which is little to learn from"
