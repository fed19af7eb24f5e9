"""Running episodes on a policy's stream, and keeping what it said at each step."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from uwcql.client import Episode, Policy, PolicyClient, Step
from uwcql.evaluator.rollout import Trajectory, Wrap, roll_out, unwrapped
from uwcql.evaluator.success import Success, success_of
from uwcql.protos.card import flatten_observation
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.protos.stated_limits import observation_limits, shares_past
from uwcql.protos.tensors import Floats

# This many steps before a fall do not count as healthy, and an alarm in them is not a false one.
STEPS_BEFORE_FALL = 50
# One request in this many is timed. A timed request must not overlap another, which slows the rollout.
TIMED_EVERY = 19
TRACED_EPISODES, TRACE_POINTS = 20, 200


@dataclass(frozen=True)
class EpisodeRecord:
    """One episode's outcome, with the policy's uncertainty and alarm level at each step.

    Step 0 is the first decision. The alarm is on from `alarm_step` to the end.
    """

    total_reward: float
    fell: bool
    uncertainty: Floats
    alarm_level: Floats
    alarm_step: int | None
    suspects: tuple[str, ...]
    success: bool | None = None
    any_step_success: bool = False
    past_limits: Mapping[str, float] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.uncertainty)


@dataclass(frozen=True)
class Trace:
    """An episode, thinned for a plot: each value is the highest of `stride` steps."""

    stride: int
    uncertainty: list[float]
    alarm_level: list[float]
    alarm_step: int | None


def traces(episodes: Sequence[EpisodeRecord]) -> list[Trace]:
    def thinned(values: Floats, stride: int) -> list[float]:
        return [round(value, 3) for value in np.maximum.reduceat(values, range(0, len(values), stride)).tolist()]

    strides = [math.ceil(episode.length / TRACE_POINTS) for episode in episodes[:TRACED_EPISODES]]
    return [
        Trace(stride, thinned(episode.uncertainty, stride), thinned(episode.alarm_level, stride), episode.alarm_step)
        for episode, stride in zip(episodes, strides, strict=False)
    ]


def success(episodes: Sequence[EpisodeRecord]) -> Success | None:
    return success_of([episode.success for episode in episodes], [episode.any_step_success for episode in episodes])


def past_limits(episodes: Sequence[EpisodeRecord]) -> dict[str, float]:
    """For each limit on an observation, the share of all the steps that lie past it."""
    lengths = [episode.length for episode in episodes]
    return {
        limit: float(np.average([episode.past_limits[limit] for episode in episodes], weights=lengths))
        for limit in episodes[0].past_limits
    }


def watch(
    policy: Policy,
    environment: Environment,
    seeds: Sequence[int],
    wrap: Wrap = unwrapped,
    latencies: list[float] | None = None,
) -> Iterator[EpisodeRecord]:
    """Run one episode for each seed, and yield them in order.

    A sample of the requests is timed, and their seconds are appended to `latencies`.
    """
    with policy.episode() as stream:
        watcher = _Watcher(stream, [] if latencies is None else latencies)
        groups = 2 if isinstance(policy, PolicyClient) else 1
        for lane, episode in enumerate(roll_out(environment, seeds, watcher.choose, wrap, groups)):
            stream.reset([lane])
            uncertainty, alarm_level = np.array(watcher.scores.pop(lane), np.float32).T
            alarm_step, suspects = watcher.alarms.pop(lane, (None, ()))
            yield EpisodeRecord(
                total_reward=episode.total_reward,
                fell=bool(episode.terminated),
                uncertainty=uncertainty,
                alarm_level=alarm_level,
                alarm_step=alarm_step,
                suspects=suspects,
                success=episode.success,
                any_step_success=episode.any_step_success,
                past_limits=_shares_past_limits(episode, policy.card),
            )


def _shares_past_limits(episode: Trajectory, card: ModelCard) -> dict[str, float]:
    if not (limits := observation_limits(card)):
        return {}
    reached = np.array([flatten_observation(each, card.observation_fields) for each in episode.observations[1:]])
    return shares_past(limits, reached, np.ones(len(reached)))


class _Watcher:
    """Chooses actions for `roll_out` through a stream, and keeps each lane's scores and first alarm."""

    def __init__(self, stream: Episode, latencies: list[float]) -> None:
        self._stream, self._latencies, self._requests = stream, latencies, 0
        self._sent: deque[list[int]] = deque()
        self._received: deque[Floats] = deque()
        self.scores: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        self.alarms: dict[int, tuple[int, tuple[str, ...]]] = {}

    def choose(self, observations: Floats, lanes: list[int]) -> Callable[[], Floats]:
        is_timed, self._requests = self._requests % TIMED_EVERY == 0, self._requests + 1
        while is_timed and self._sent:
            self._record_reply(self._stream.receive())
        started = time.perf_counter()
        self._stream.send(observations, lanes)
        self._sent.append(lanes)
        if is_timed:
            step = self._stream.receive()
            self._latencies.append(time.perf_counter() - started)
            self._record_reply(step)
        return self._next_actions

    def _next_actions(self) -> Floats:
        if not self._received:
            self._record_reply(self._stream.receive())
        return self._received.popleft()

    def _record_reply(self, step: Step) -> None:
        rows = zip(
            self._sent.popleft(), step.suspects, step.uncertainty.tolist(), step.alarm_level.tolist(), strict=True
        )
        for lane, suspects, uncertainty, level in rows:
            if suspects:
                self.alarms.setdefault(lane, (len(self.scores[lane]), suspects))
            self.scores[lane].append((uncertainty, level))
        self._received.append(step.action)
