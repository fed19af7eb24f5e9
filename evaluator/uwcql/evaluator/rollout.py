"""The one rollout loop: evaluation, training's periodic scores and data collection all use it."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uwcql.evaluator.environments import Env, continuous_actions, make_environment, observation_layout
from uwcql.evaluator.success import reported_success
from uwcql.protos.card import flatten_observation
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment
from uwcql.protos.tensors import Floats

MAX_LANES = 32

# Takes a row of observations for each running episode, and those episodes' numbers; returns their actions,
# or a function that waits for them. Such functions are called in the order that they were returned.
ChooseActions = Callable[[Floats, list[int]], Floats | Callable[[], Floats]]
Wrap = Callable[[Env], Env]


def unwrapped(env: Env) -> Env:
    return env


@dataclass
class Trajectory:
    """One episode. It has one observation more than it has actions."""

    seed: int
    observations: list[Any]
    actions: list[Floats] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None  # the last success flag that the environment reported, if any
    any_step_success: bool = False

    @property
    def total_reward(self) -> float:
        return math.fsum(self.rewards)


def roll_out(
    environment: Environment, seeds: Sequence[int], choose: ChooseActions, wrap: Wrap = unwrapped, groups: int = 1
) -> Iterator[Trajectory]:
    """Yield one episode for each seed, in order.

    Up to `MAX_LANES` episodes step together, split into `groups` that each get their own calls of `choose`. With two
    groups, one is simulated while the other's actions are on their way.
    """
    envs = [wrap(make_environment(environment)) for _ in seeds[:MAX_LANES]]
    try:
        for first in range(0, len(seeds), MAX_LANES):
            yield from _step_together(envs, seeds[first : first + MAX_LANES], first, choose, groups)
    finally:
        for env in envs:
            env.close()


def _step_together(
    envs: list[Env], seeds: Sequence[int], first_lane: int, choose: ChooseActions, groups: int
) -> list[Trajectory]:
    _, fields = observation_layout(envs[0].observation_space)
    space = continuous_actions(envs[0].action_space)
    # Observations are copied because an environment may return the same buffer at every step.
    keep: Callable[[Any], Any] = np.array
    if fields:
        keep = copy.deepcopy
    episodes = [Trajectory(seed, [keep(env.reset(seed=seed)[0])]) for env, seed in zip(envs, seeds, strict=False)]
    asked: deque[tuple[list[int], Floats | Callable[[], Floats]]] = deque()

    def ask(lanes: Iterable[int]) -> None:
        if running := [i for i in lanes if not (episodes[i].terminated or episodes[i].truncated)]:
            observations = np.array([flatten_observation(episodes[i].observations[-1], fields) for i in running])
            asked.append((running, choose(observations, [first_lane + i for i in running])))

    for group in range(groups):
        ask(range(group, len(episodes), groups))
    while asked:
        running, answer = asked.popleft()
        actions = answer() if callable(answer) else answer
        # MuJoCo takes a NaN without complaint, and charges an out-of-range action its full control cost.
        if not np.isfinite(actions).all():
            raise UwcqlError("The policy gave an action that is not finite.")
        actions = actions.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)
        for i, action in zip(running, actions, strict=True):
            episode = episodes[i]
            observation, reward, episode.terminated, episode.truncated, info = envs[i].step(action)
            episode.observations.append(keep(observation))
            episode.actions.append(action)
            episode.rewards.append(float(reward))
            if (success := reported_success(info)) is not None:
                episode.success = success
                episode.any_step_success |= success
        ask(running)
    return episodes
