"""Scoring a policy on seeded episodes."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uwcql.client import Policy, PolicyClient
from uwcql.client.protocol import is_address
from uwcql.evaluator.digits import number
from uwcql.evaluator.environments import (
    check_fit,
    choose_environment,
    given_references,
    import_environment,
    make_environment,
    task_name,
)
from uwcql.evaluator.fault_report import FaultReport, fault_report
from uwcql.evaluator.fault_spec import FaultSpec, parse_fault
from uwcql.evaluator.rollout import unwrapped
from uwcql.evaluator.statistics import confidence_interval
from uwcql.evaluator.success import Success
from uwcql.evaluator.video import film
from uwcql.evaluator.watching import Trace, past_limits, success, traces, watch
from uwcql.protos.card import dataset_return, normalized_score
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment, ModelCard, ReferenceReturns
from uwcql.support import defaults

logger = logging.getLogger(__name__)

MAX_EPISODES = 100_000
# About one healthy step in a hundred lies above this.
HIGH_UNCERTAINTY = 0.99
_NO_SCORE = "There is no score to check. Give --references, as `0 100` to check the return itself."


@dataclass(frozen=True)
class Evaluation:
    """A policy's results. Every field but `fault` describes the healthy episodes.

    Intervals are 95% ones. Latency is that of one request, which holds a row for each of several episodes.
    """

    env_id: str
    seeds: list[int]
    returns: list[float]
    lengths: list[int]
    mean_return: float
    return_interval: tuple[float, float] | None
    normalized_score: float | None
    dataset_return: float | None
    dataset_score: float | None
    mean_uncertainty: float
    high_uncertainty_share: float
    latency_p50_ms: float
    latency_p99_ms: float
    alarm_steps: list[int | None]
    alarm_share: float
    fault: FaultReport | None
    traces: list[Trace]
    success: Success | None
    past_limits: dict[str, float]

    def require_score(self, least: float) -> None:
        if (score := self.normalized_score) is None:
            raise UwcqlError(_NO_SCORE)
        if not score >= least:
            shown = number(score, min(least - score, abs(score)))
            raise UwcqlError(f"The score, {shown if float(shown) < least else score}, is below {least:.15g}.")


@dataclass(frozen=True)
class Setup:
    """An evaluation's arguments, checked and resolved.

    `scale` holds the reference returns that score the policy, and `dataset_scale` those that score its data.
    """

    environment: Environment
    seeds: list[int]
    fault: FaultSpec | None
    scale: ReferenceReturns
    dataset_scale: ReferenceReturns


def set_up(
    card: ModelCard,
    episodes: int,
    env: str | None,
    seed: int,
    fault: str | None,
    references: tuple[float, float] | None,
    min_score: float | None = None,
) -> Setup:
    """Resolve an evaluation's arguments, and raise for any mistake that shows without running an episode."""
    check_episodes(episodes, seed)
    given = given_references(references)
    spec = None if fault is None else parse_fault(fault)
    environment, known = environment_for(card, env)
    if spec:
        spec.check(environment, card)
    if min_score is not None:
        if not min_score < math.inf:
            raise UwcqlError(f"No score can reach {min_score}. Give --min-score a number.")
        if normalized_score(0, given or known) is None:
            raise UwcqlError(_NO_SCORE)
    dataset_scale = given or (card.reference_returns if card.environment.id else known)
    return Setup(environment, list(range(seed, seed + episodes)), spec, given or known, dataset_scale)


def evaluate(
    policy: Policy,
    episodes: int = defaults.EVALUATION_EPISODES,
    env: str | None = None,
    seed: int = defaults.SEED,
    fault: str | None = None,
    references: tuple[float, float] | None = None,
    video: str | Path | None = None,
) -> Evaluation:
    """Run episodes with the seeds `seed`, `seed + 1`, ... With a `fault`, run the same ones again with it.

    `references` are the returns that score 0 and 100. `video` is a file to film the first episode into, with its fault.
    """
    return run_episodes(policy, set_up(policy.card, episodes, env, seed, fault, references), video)


def run_episodes(policy: Policy, setup: Setup, video: str | Path | None = None) -> Evaluation:
    card = policy.card
    environment, seeds, spec, scale = setup.environment, setup.seeds, setup.fault, setup.scale
    if video:
        film(policy, environment, seeds[0], spec.wrapper(card) if spec else unwrapped, Path(video))
    latencies: list[float] = []
    healthy = list(watch(policy, environment, seeds, latencies=latencies))
    faulty = list(watch(policy, environment, seeds, spec.wrapper(card))) if spec else []

    returns = [episode.total_reward for episode in healthy]
    mean_return = float(np.mean(returns))
    uncertainty = np.concatenate([episode.uncertainty for episode in healthy])
    return Evaluation(
        env_id=environment.id,
        seeds=seeds,
        returns=returns,
        lengths=[episode.length for episode in healthy],
        mean_return=mean_return,
        return_interval=confidence_interval(returns),
        normalized_score=normalized_score(mean_return, scale),
        dataset_return=dataset_return(card),
        dataset_score=normalized_score(dataset_return(card), setup.dataset_scale),
        mean_uncertainty=float(uncertainty.mean()),
        high_uncertainty_share=float((uncertainty > HIGH_UNCERTAINTY).mean()),
        latency_p50_ms=1000 * float(np.percentile(latencies, 50)),
        latency_p99_ms=1000 * float(np.percentile(latencies, 99)),
        alarm_steps=[episode.alarm_step for episode in healthy],
        alarm_share=float(np.mean([episode.alarm_step is not None for episode in healthy])),
        fault=fault_report(spec, healthy, faulty, scale) if spec else None,
        traces=traces(healthy),
        success=success(healthy),
        past_limits=past_limits(healthy),
    )


def check_episodes(episodes: int, seed: int) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise UwcqlError(f"The number of episodes must be from 1 to {MAX_EPISODES}, not {episodes}.")
    if seed < 0:
        raise UwcqlError(f"The seed must be 0 or more, not {seed}.")


def environment_for(card: ModelCard, env: str | None) -> tuple[Environment, ReferenceReturns]:
    """The environment to run a policy in, checked to fit it: the one that the user named, or the card's."""
    env_id = import_environment(env) if env else None
    environment, references = choose_environment(env_id, card.environment, card.reference_returns)
    if not environment.id:
        raise UwcqlError("This policy was trained without an environment. Name one with --env.")
    with make_environment(environment) as instance:
        check_fit(instance, card, "this policy")
    if card.environment.id and task_name(card.environment.id) != task_name(environment.id):
        logger.warning("This policy was trained for %s, not for %s.", card.environment.id, environment.id)
    return environment, references


def can_run(card: ModelCard) -> bool:
    """Whether the card names an environment that can be made here, and fits."""
    try:
        environment_for(card, None)
    except UwcqlError:
        return False
    return True


def open_policy(target: str | Path, model: str | None = None, **alarm: Any) -> AbstractContextManager[Policy]:
    """Open a server's HOST:PORT or a policy file.

    A server's credentials come from environment variables. `alarm` holds `LocalPolicy`'s alarm options, for a file
    only.
    """
    if is_address(target):
        if alarm:
            raise UwcqlError("A server sets its own alarm. Give the alarm's options to `uwcql serve`.")
        return PolicyClient.from_environment(str(target), model)
    if model:
        raise UwcqlError("--model chooses among a server's models, and a file has only one. Leave it out.")
    if Path(target).suffix != ".onnx" and not Path(target).is_file():
        raise UwcqlError(f"{target} is neither a policy file nor a server's HOST:PORT.")
    from uwcql.serving import LocalPolicy  # a remote evaluation need not load onnxruntime

    return nullcontext(LocalPolicy(target, **alarm))
