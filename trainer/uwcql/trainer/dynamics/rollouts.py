"""Running a policy in a learned world, on many lanes at once."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from uwcql.protos.memory import COUNTS
from uwcql.trainer.dynamics.world import Assessment, Prediction, World


class Lanes(NamedTuple):
    """Imagined episodes between two steps, in the environment's units.

    Attributes:
        rows: the logged step whose disturbances each lane meets next.
        pasts: the last steps' observations and actions, newest first. There is at least one step.
        ages: (lanes, 1), how many steps have led straight here.
        counts: (lanes, 2), how many of the past's observations and actions the policy knows.
    """

    rows: Tensor
    observations: Tensor
    pasts: Tensor
    ages: Tensor
    counts: Tensor

    @classmethod
    def at(cls, world: World, rows: Tensor, history: int) -> Self:
        """Lanes that start at these logged steps, for a policy that sees `history` past ones."""
        logged = world.logged
        pasts, ages = logged.pasts(rows, max(1, history, world.window)), logged.ages[rows, None]
        return cls(rows, logged.observations[rows], pasts, ages, ages.float().repeat(1, 2))

    def seen_past(self, values: int) -> Tensor:
        """The past as a policy takes it, which has this many `values`. See `uwcql.protos.memory`."""
        return torch.cat([self.pasts[:, : values - COUNTS], self.counts], dim=1) if values else self.pasts[:, :0]


class Path(NamedTuple):
    """Some steps of every lane. Each tensor's first axes are (steps, lanes)."""

    next_observations: Tensor
    actions: Tensor
    assessed: Assessment


def unroll(
    world: World, lanes: Lanes, act: Callable[[Lanes], Tensor], steps: int, blends: Tensor, noise: float = 1.0
) -> tuple[Path, Lanes]:
    """The next `steps` steps, and the lanes after them. Gradients flow through all of it.

    A lane runs on after its episode has ended: `Assessment.endings` says how much its steps still count.
    """
    taken = []
    for _ in range(steps):
        rows, observations, pasts, ages, counts = lanes
        actions = act(lanes)
        prediction = world.predict(observations, actions, pasts, ages, rows, blends, noise)
        taken.append((observations, actions, *prediction))
        pasts = torch.cat([observations, actions, pasts[:, : -world.logged.step_size]], dim=1)
        lanes = Lanes((rows + 1) % world.logged.rows, prediction.next_observations, pasts, ages + 1, counts + 1)
    observations, actions, *predicted = map(torch.cat, zip(*taken, strict=True))
    assessed = world.assess(observations, actions, Prediction(*predicted))
    by_step = [part.unflatten(0, (steps, -1)) for part in (predicted[0], actions, *assessed)]
    return Path(by_step[0], by_step[1], Assessment(*by_step[2:])), lanes


def shares_before(going_on: Tensor) -> Tensor:
    """From the share of a lane that goes on after each step, to the share that is left before it: (steps, lanes)."""
    return torch.cat([torch.ones_like(going_on[:1]), going_on[:-1].cumprod(0)])
