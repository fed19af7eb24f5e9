"""`estimate`: what policies would earn, from logged data alone, beside what the logged behaviour did."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import torch
from torch import Tensor

from uwcql.protos.card import action_names
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Limit, ModelCard, TrainingSummary
from uwcql.protos.stated_limits import observation_limits
from uwcql.serving import LocalPolicy
from uwcql.support import defaults
from uwcql.trainer.data.columns import Columns, positions_of
from uwcql.trainer.data.holding_out import held_out_rows, held_out_steps, stretches_needed
from uwcql.trainer.data.loading import Source, load_for_policy
from uwcql.trainer.dynamics.ensemble import MEMBERS_A_ROLE, Ensemble
from uwcql.trainer.dynamics.history_choice import choose_history
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.rollouts import Lanes
from uwcql.trainer.hardware.cpu import keep_freed_memory, using_threads
from uwcql.trainer.judging.judge import Judge
from uwcql.trainer.judging.verdicts import Estimate, estimate_from

LEAST_ROWS = 100


@overload
def estimate(
    policy: str | Path,
    dataset: Source,
    discount: float = ...,
    steps: int = ...,
    seed: int = ...,
    columns: Columns | None = ...,
    reward: str | None = ...,
) -> Estimate: ...
@overload
def estimate(
    policy: list[str] | list[Path],
    dataset: Source,
    discount: float = ...,
    steps: int = ...,
    seed: int = ...,
    columns: Columns | None = ...,
    reward: str | None = ...,
) -> list[Estimate]: ...
def estimate(
    policy: str | Path | Sequence[str | Path],
    dataset: Source,
    discount: float = defaults.ESTIMATE_DISCOUNT,
    steps: int = defaults.ESTIMATE_STEPS,
    seed: int = defaults.ESTIMATE_SEED,
    columns: Columns | None = None,
    reward: str | None = None,
) -> Estimate | list[Estimate]:
    """Judge a policy file in a dynamics model of `dataset`, which gets up to `steps` updates.

    A list of files shares one model, and gives a list of estimates in the same order. The data is read as the first
    policy's was.
    """
    if not (0 < discount <= 1 and steps >= 1 and 0 <= seed < 2**32):
        raise UwcqlError("The discount must be above 0 and at most 1, the steps 1 or more, and the seed 0 or more.")
    paths = [policy] if isinstance(policy, str | os.PathLike) else list(policy)
    if not paths:
        raise UwcqlError("Name one policy file or more to estimate.")
    policies = [LocalPolicy(path) for path in paths]
    orders = [_column_orders(each.card, policies[0].card, path) for each, path in zip(policies, paths, strict=True)]
    limits = [
        Limit(name=limit.name, column=sensors[limit.column], kind=limit.kind, value=limit.value)
        for each, (sensors, _) in zip(policies, orders, strict=True)
        for limit in observation_limits(each.card)
    ]
    keep_freed_memory()
    judge = _judge(policies[0].card, dataset, discount, steps, seed, columns, reward)
    with using_threads(1):
        estimates = [_estimate(each, *order, limits, judge) for each, order in zip(policies, orders, strict=True)]
    return estimates[0] if isinstance(policy, str | os.PathLike) else estimates


def _judge(
    first: ModelCard,
    source: Source,
    discount: float,
    steps: int,
    seed: int,
    columns: Columns | None,
    reward: str | None,
) -> Judge:
    data, card = load_for_policy(source, first, columns, reward), ModelCard()
    if not data.has_rewards:
        raise UwcqlError(
            f"{data.name} has no reward to estimate. Give --reward a formula, or say --column reward=NAME."
        )
    if len(data.rewards) < LEAST_ROWS:
        raise UwcqlError(
            f"{data.name} has {len(data.rewards)} transitions, and an estimate needs {LEAST_ROWS} or more."
        )
    card.CopyFrom(first)
    card.reward_formula = reward or first.reward_formula
    holding = TrainingSummary(seed=seed, held_out_stretches=stretches_needed(data, held_out_steps(data)))
    logged = Logged(data, held_out_rows(data, holding))
    threads = min(torch.get_num_threads(), MEMBERS_A_ROLE)
    history = choose_history(logged.dataset, card.observation_names).steps
    # It has the role of a run's judge, and so never the seed of a model that taught a policy.
    ensemble = Ensemble(logged, card, ["judge"], steps=steps, seed=seed, threads=threads, looks_back=history > 0)
    with ensemble, using_threads(1):
        return Judge(ensemble.world("judge"), card, history, discount, steps, seed)


def _column_orders(card: ModelCard, first: ModelCard, path: str | Path) -> tuple[list[int], list[int]]:
    """Where this policy's observations and actions lie among those of the first."""
    sensors = positions_of(card.observation_names, first.observation_names)
    actions = positions_of(action_names(card), action_names(first))
    if sensors is None or actions is None:
        kind = "observations" if sensors is None else "actions"
        raise UwcqlError(f"{path} has other {kind} than the first policy. Estimate it by itself.")
    return sensors, actions


def _estimate(
    policy: LocalPolicy, sensors: list[int], actions: list[int], limits: list[Limit], judge: Judge
) -> Estimate:
    layout, one_step = policy.model.memory_layout, [*sensors, *(len(sensors) + index for index in actions)]
    steps = [lag * len(one_step) + place for lag in range(layout.history) for place in one_step]
    in_past, back = [*steps, *range(len(steps), layout.past_size)], torch.tensor(actions).argsort()

    def act(lanes: Lanes) -> Tensor:
        seen = lanes.observations.numpy().take(sensors, 1), lanes.seen_past(layout.past_size).numpy().take(in_past, 1)
        return torch.from_numpy(policy.model.actions_after(*seen))[:, back]

    return estimate_from(judge.run(act, layout.history, limits), judge)
