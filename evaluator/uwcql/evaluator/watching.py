"""Running episodes on a policy's stream, and keeping what it said at each step."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from uwcql.client import Policy
from uwcql.evaluator.rollout import Wrap, roll_out, unwrapped
from uwcql.protos.policy_pb2 import Environment
from uwcql.protos.tensors import Floats

# These lead to a fall, so they are not healthy, and an alarm in them is not a false one.
STEPS_BEFORE_FALL = 50


@dataclass(frozen=True)
class Watched:
    """Step 0 is the first decision. The alarm is on from `alarm_step` to the end."""

    total_reward: float
    fell: bool
    uncertainty: Floats
    alarm_level: Floats
    alarm_step: int | None
    suspects: tuple[str, ...]

    @property
    def length(self) -> int:
        return len(self.uncertainty)


def watch(
    policy: Policy,
    environment: Environment,
    seeds: Sequence[int],
    wrap: Wrap = unwrapped,
    latencies: list[float] | None = None,
) -> Iterator[Watched]:
    """One for each seed, in order. Each request's seconds are added to `latencies`."""
    scores: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
    alarms: dict[int, tuple[int, tuple[str, ...]]] = {}

    with policy.episode() as stream:

        def choose(observations: Floats, lanes: list[int]) -> Floats:
            started = time.perf_counter()
            step = stream.act(observations, lanes)
            if latencies is not None:
                latencies.append(time.perf_counter() - started)
            for lane, suspects, *row in zip(
                lanes, step.suspects, step.uncertainty.tolist(), step.alarm_level.tolist(), strict=True
            ):
                if suspects:
                    alarms.setdefault(lane, (len(scores[lane]), suspects))
                scores[lane].append((row[0], row[1]))
            return step.action

        for lane, episode in enumerate(roll_out(environment, seeds, choose, wrap)):
            stream.reset([lane])
            uncertainty, alarm_level = np.array(scores.pop(lane), np.float32).T
            yield Watched(
                episode.total_reward, bool(episode.terminated), uncertainty, alarm_level, *alarms.pop(lane, (None, ()))
            )
