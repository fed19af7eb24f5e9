"""The model's check of itself: it replays the actions of held-out stretches, and is compared with what followed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.rollouts import Lanes, unroll
from uwcql.trainer.dynamics.world import World

STEPS, LANES, LEAST_STARTS = 20, 512, 50
# An error counts for at most this many deviations, so that one stretch that ran away does not decide.
ERROR_CAP = 3
# It passes if it leaves no more than this share of the error of guessing that nothing changes, or the mean.
MOST_ERROR_SHARE = 0.9
# Sensors that nothing can predict may swamp the others. So about all of it may be left, if one sensor has only this.
WHOLE_ERROR_SHARE, BEST_SENSOR_SHARE = 1.1, 0.6
# The errors in its rewards may add up to this share of the rewards' own root mean square.
MOST_REWARD_BIAS = 0.15
# A model whose members drift this many deviations apart counts as wholly rough.
ROUGH_SPREAD = 0.05
TRACED_SENSORS, TRACED_PIECES = 6, 8


@dataclass(frozen=True)
class ModelCheck:
    """All is measured over `steps` steps. Errors are root mean squares over the sensors, in their deviations.

    Attributes:
        failure: why the model cannot be trusted, or None if it can.
        errors: its mean error after each step.
        naive_errors: those of the better of two guesses: that nothing changes, and the mean.
        reward_bias: its mean reward less the logged one, as a share of the rewards' root mean square.
        roughness: from 0, for members that predict alike over these steps, to 1.
    """

    failure: str | None
    steps: int = 0
    errors: tuple[float, ...] = ()
    naive_errors: tuple[float, ...] = ()
    reward_bias: float = 0.0
    roughness: float = 1.0


@dataclass(frozen=True)
class Trace:
    """A sensor along held-out steps, in pieces. Each prediction starts from the log, and knows only the actions."""

    sensor: str
    logged: list[list[float]]
    predicted: list[list[float]]


def replay(world: World, starts: Tensor, steps: int, blends: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """The observations and the rewards that the model expects of the logged actions from these rows on."""
    path, _ = unroll(
        world, Lanes.at(world, starts, 0), lambda lanes: world.logged.actions[lanes.rows], steps, blends, noise
    )
    return path.next_observations, path.assessed.rewards


def checked_starts(world: World) -> tuple[Tensor, int]:
    """Flags for the held-out rows that a check can start from, and how many steps it can take from them."""
    logged = world.logged
    unseen = logged.held_out & logged.has_past(world.window)
    if int(unseen.sum()) < LEAST_STARTS:
        return unseen, 0
    steps = min(STEPS, 1 + int(logged.following[unseen].median()))
    return unseen & (logged.following >= steps - 1), steps


@torch.no_grad()
def check(world: World) -> ModelCheck:
    logged, (flags, steps) = world.logged, checked_starts(world)
    if not steps:
        return ModelCheck(f"the log is too short to check it on {LEAST_STARTS} held-out steps")
    starts = Draws(flags)(LANES, torch.Generator().manual_seed(0))
    rows, predicted = starts + torch.arange(steps)[:, None], ~world.linear.replayed
    truth = logged.next_observations[rows]

    def errors_of(guesses: Tensor, wanted: Tensor = truth) -> Tensor:
        sizes = ((guesses - wanted) / logged.deviations)[..., predicted].square().mean(-1).sqrt()
        return sizes.nan_to_num(ERROR_CAP).clamp(max=ERROR_CAP).mean(1)

    expected, _ = replay(world, starts, steps, world.even_blend, noise=0)
    errors = errors_of(expected)
    naive_guesses = logged.observations[starts], truth.mean((0, 1))
    naive = errors_of(naive_guesses[0]).minimum(errors_of(naive_guesses[1]))
    alone, _ = replay(world, starts, steps, torch.eye(world.size)[0].view(-1, 1, 1), noise=0)
    roughness = min(1, float(errors_of(alone, expected)[-1]) / ROUGH_SPREAD)
    # With the disturbances of these stretches, since a cost such as a distance from a setpoint is made of them.
    _, rewards = replay(world, starts, steps, world.even_blend, noise=1)
    bias = float((rewards - logged.rewards[rows]).mean() / (logged.rewards.square().mean().sqrt() + 1e-30))

    failure = None
    share = float(errors.sum() / naive.sum().clamp(min=1e-30))
    own, unchanged, usual = ((guesses - truth).abs().mean((0, 1)) for guesses in (expected, *naive_guesses))
    knows_a_sensor = (own < BEST_SENSOR_SHARE * unchanged.minimum(usual))[predicted].any()
    if not share <= (WHOLE_ERROR_SHARE if knows_a_sensor else MOST_ERROR_SHARE):
        failure = f"over {steps} held-out steps it leaves {share:.0%} of the error of a guess that knows no dynamics"
    elif not abs(bias) <= MOST_REWARD_BIAS:
        failure = f"over {steps} held-out steps its rewards are too {'high' if bias > 0 else 'low'} by {abs(bias):.0%}"
    return ModelCheck(failure, steps, tuple(errors.tolist()), tuple(naive.tolist()), bias, roughness)


@torch.no_grad()
def traces(world: World, names: Sequence[str]) -> list[Trace]:
    """The first few sensors that the model predicts, along the first held-out steps."""
    logged, (flags, steps) = world.logged, checked_starts(world)
    if not steps:
        return []
    starts = torch.nonzero(flags).squeeze(1)[::steps][:TRACED_PIECES]
    expected, _ = replay(world, starts, steps, world.even_blend, noise=0)
    truth, first = logged.next_observations[starts + torch.arange(steps)[:, None]], logged.observations[None, starts]
    pieces = [torch.cat([first, each]).nan_to_num().permute(2, 1, 0) for each in (truth, expected)]
    columns = torch.nonzero(~world.linear.replayed).squeeze(1)[:TRACED_SENSORS].tolist()
    return [Trace(names[column], pieces[0][column].tolist(), pieces[1][column].tolist()) for column in columns]
