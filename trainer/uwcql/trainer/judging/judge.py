"""What a policy earns in a learned world, from the log's own starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uwcql.protos.policy_pb2 import Limit, ModelCard
from uwcql.protos.stated_limits import shares_past
from uwcql.protos.tensors import Doubles
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.dynamics.checking import check
from uwcql.trainer.dynamics.rollouts import Lanes, shares_before, unroll
from uwcql.trainer.dynamics.world import World
from uwcql.trainer.judging.behaviour import logged_value
from uwcql.trainer.judging.stand_in import fit_stand_in
from uwcql.trainer.settings.config import FENCE_WEIGHT

MAX_HORIZON, ONE_RUN_HORIZON = 1000, 500
IMAGINED_STEPS, LANE_RANGE, STEPS_AT_ONCE = 128_000, (128, 1024), 25
MAX_STARTS, BLEND_SPREAD = 5000, 0.5
# With fewer episodes than this, stretches of them count as episodes too.
LEAST_STARTS = 10
# A horizon ends where rewards count for less than this, and a lane where less than this is left of it.
NEGLIGIBLE = 1e-3
# Over a whole episode, the little doubt that logged steps have too would add up. So trust is lost only past these.
# A smooth model is allowed up to twice the doubt, since its errors are small even then.
DOUBT_ALLOWED, BEYOND_ALLOWED = 2.0, 0.1
# Doubt is averaged over this many steps, since it leaps for a step or two at every impact.
DOUBT_STEPS = 20
DOUBT_RATE = 0.03
# A plant that runs on without end forgets, so a doubtful step puts only this many more in doubt.
FORGETTING_STEPS = 50
# A step that is not trusted might earn as little, or as much, as all but this share of the logged ones.
EXTREME_SHARE = 0.05


@dataclass(frozen=True)
class Trial:
    """A policy's discounted returns, one for each lane.

    Attributes:
        plain: if the model is right everywhere.
        cautious: if the steps that are not trusted earn little.
        hopeful: if they earn much.
        support: the share of the steps that is trusted.
        travel: each action's mean move in a step, as a multiple of the log's.
        length: the mean number of steps in an episode.
        past_limits: for each limit on an observation, the share of the steps that lie past it.
        logged_past_limits: the same for the log.
    """

    plain: Doubles
    cautious: Doubles
    hopeful: Doubles
    support: float
    travel: Doubles
    length: float
    past_limits: dict[str, float]
    logged_past_limits: dict[str, float]


class Judge:
    """Every policy meets the same starts and disturbances.

    Attributes:
        behaviour: the value of the logged behaviour, and `behaviour_interval` its 95% interval.
        luck: for each lane, how much more the log earned from its start than from all starts on average.
    """

    def __init__(self, world: World, card: ModelCard, history: int, discount: float, steps: int, seed: int) -> None:
        """`history` is the one that the data calls for, and `steps` the number of updates that a member got."""
        self._history, self._fit_stand_in = history, partial(fit_stand_in, world, card, history, steps, seed)
        self.world, self.discount, self.check = world, discount, check(world)
        logged, data, rng = world.logged, world.logged.dataset, np.random.default_rng(seed)
        time_limit = card.environment.max_episode_steps or MAX_HORIZON
        self.horizon = _horizon(data, discount, ONE_RUN_HORIZON if logged.runs_on else min(MAX_HORIZON, time_limit))
        starts, lengths = rng.permutation(_starts(data, self.horizon, logged.runs_on), axis=1)[:, :MAX_STARTS]
        self.behaviour, self.behaviour_interval = logged_value(data, starts, lengths, discount, rng)
        self._powers = discount ** torch.arange(self.horizon, dtype=torch.float64)
        self._powers_left = self._powers.flip(0).cumsum(0).flip(0)
        self._weight = float(np.mean(self._powers.cumsum(0).numpy()[lengths - 1]))

        if logged.runs_on:  # the policy takes over anywhere, and runs on past the log's holes
            usable = torch.nonzero(logged.has_past(world.window) & logged.sound).numpy()[:, 0]
            starts, lengths = rng.choice(usable, MAX_STARTS), np.full(MAX_STARTS, self.horizon)
        ages = np.arange(self.horizon)
        earned = (
            data.rewards[(starts[:, None] + ages) % logged.rows] * (ages < lengths[:, None])
        ) @ self._powers.numpy()
        # A policy's episodes may be as short as the log's, or last for the whole horizon.
        likely_length = math.isqrt(self.horizon * int(lengths.max()))
        lanes = np.arange(np.clip(IMAGINED_STEPS // likely_length, *LANE_RANGE)) % len(starts)
        self.starts, self.luck = torch.from_numpy(starts[lanes]), earned[lanes] - earned.mean()
        self._blends = world.draw_blends(len(lanes), BLEND_SPREAD, torch.Generator().manual_seed(seed))
        self._low, self._high = low_reward(logged.rewards), float(np.quantile(data.rewards, 1 - EXTREME_SHARE))
        self._high = max(0.0, self._high) if world.can_end else self._high

    def scale(self, value: float) -> float:
        """What a share of `value` is a share of. It is the value's size, unless its rewards nearly cancel out."""
        return max(abs(value), self._weight * float(self.world.logged.rewards.std(correction=0)) / 4)

    @cached_property
    def stand_in(self) -> Trial:
        """The trial of a stand-in for the logged controller."""
        return self.run(self._fit_stand_in(), self._history)

    @torch.no_grad()
    def run(
        self,
        act: Callable[[Lanes], Tensor],
        history: int,
        limits: Sequence[Limit] = (),
        fence_weight: float = FENCE_WEIGHT,
        is_shaken: bool = False,
    ) -> Trial:
        """The trial of a policy that sees `history` past steps, and has these `limits` on observations.

        In a shaken model all of its errors disturb the plant, and not just those that seem real, so falls are common.
        """
        lanes, parts = Lanes.at(self.world, self.starts, history), []
        logged, left = self.world.logged, torch.ones(len(self.starts))
        watched = max((limit.column + 1 for limit in limits), default=0)
        noise = 1 if is_shaken else self.world.real_noise
        for first in range(0, self.horizon, STEPS_AT_ONCE):
            steps = min(STEPS_AT_ONCE, self.horizon - first)
            path, lanes = unroll(self.world, lanes, act, steps, self._blends, noise)
            parts.append((path.next_observations[..., :watched], path.actions, *path.assessed))
            if (left := left * (1 - path.assessed.endings).prod(0)).max() < NEGLIGIBLE:
                break
        observations, actions, rewards, endings, doubts, beyond = map(torch.cat, zip(*parts, strict=True))
        strayed = (fence_weight * (beyond - BEYOND_ALLOWED).relu()).cumsum(0)
        allowed = DOUBT_ALLOWED * (2 - self.check.roughness)
        doubted = DOUBT_RATE * (_recent_sums(doubts, DOUBT_STEPS) / DOUBT_STEPS - allowed).relu()
        doubted = _recent_sums(doubted, FORGETTING_STEPS if logged.runs_on else self.horizon)
        trust, alive = torch.exp(-strayed - doubted), shares_before(1 - endings)
        weights = alive * self._powers[: len(alive), None]
        cautious = (weights * torch.lerp(rewards.clamp(max=self._low), rewards, trust)).sum(0)
        # What has lost trust may not even end when the model says so.
        newly_lost = -alive * trust.diff(dim=0, prepend=torch.ones_like(trust[:1]))
        hopeful = (weights * trust * rewards).sum(0) + self._high * (
            self._powers_left[: len(alive)] @ newly_lost.double()
        )
        moves = (actions.diff(dim=0).abs() * alive[1:, :, None]).sum((0, 1)) / alive[1:].sum().clamp(min=1)
        return Trial(
            (weights * rewards).sum(0).numpy(),
            cautious.numpy(),
            hopeful.numpy(),
            float((weights * trust).sum() / weights.sum()),
            (moves * logged.per_usual_move).double().numpy(),
            float(alive.sum(0).mean()),
            shares_past(limits, observations, alive),
            shares_past(limits, logged.next_observations, logged.sound),
        )


def low_reward(rewards: Tensor) -> float:
    """What a step is taken to earn once the model is no longer trusted. An ending earns 0, so it is no more."""
    return min(0.0, float(np.quantile(rewards.numpy(), EXTREME_SHARE)))


def _recent_sums(values: Tensor, steps: int) -> Tensor:
    """For each step of `values` (steps, lanes), the sum of the last `steps`."""
    sums = values.double().cumsum(0)
    return torch.cat([sums[:steps], sums[steps:] - sums[:-steps]]).float()


def _horizon(data: Dataset, discount: float, most: int) -> int:
    """How many steps a value sums: up to the log's time limit, or until the discount makes them negligible."""
    lengths = data.episode_lengths
    longest, usual = np.argsort(-lengths, kind="stable")[[0, min(LEAST_STARTS, int(np.count_nonzero(lengths))) // 2]]
    reach, is_terminal = int(lengths[usual]), data.terminals[data.episodes.ends[[longest, usual]] - 1]
    # If even the long episodes all fell, a better policy may last longer than any of them.
    if is_terminal[1] and lengths[longest] > reach:
        reach = most if is_terminal[0] else int(lengths[longest])
    reach = min(reach, most)
    return max(1, min(reach, math.ceil(math.log(NEGLIGIBLE, discount)) if discount < 1 else reach))


def _starts(data: Dataset, horizon: int, runs_on: bool) -> NDArray[np.int64]:
    """The first row and the length, up to the horizon, of each stretch whose value counts, as (2, stretches).

    The stretches are the episodes, or pieces of them if there are too few, or if they are only parts of one run.
    """
    episodes = data.episodes
    starts, ends = episodes.starts[episodes.lengths > 0], episodes.ends[episodes.lengths > 0]
    if len(starts) < LEAST_STARTS or runs_on:
        starts = np.concatenate([np.arange(start, end, horizon) for start, end in zip(starts, ends, strict=True)])
        ends = ends[ends.searchsorted(starts, "right")]
    return np.stack([starts, np.minimum(ends - starts, horizon)])
