"""The imagined episodes that are under way. They go on from update to update, and so reach where the policy leads."""

import torch
from torch import Tensor, nn

from uwcql.trainer.data.windows import takeover_counts
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.rollouts import Lanes
from uwcql.trainer.dynamics.world import World

# Of the new lanes, this share start at an episode's first step.
FIRST_SHARE = 0.15


class RunningLanes(nn.Module):
    def __init__(self, world: World, count: int, history: int, generator: torch.Generator) -> None:
        super().__init__()
        self._world, self._count, self._history, self._generator = world, count, history, generator
        logged = world.logged
        weights = logged.episode_weights * logged.has_past(world.window)
        firsts = weights * (logged.ages == 0) * (not logged.runs_on)
        self._draw = Draws(
            weights / weights.sum() + firsts * (FIRST_SHARE / (1 - FIRST_SHARE) / firsts.sum().clamp(min=1e-30))
        )
        for name, tensor in self._new()._asdict().items():
            self.register_buffer(name, tensor)

    def now(self) -> Lanes:
        return Lanes(*self.buffers())

    def go_on(self, after: Lanes, chances: Tensor) -> None:
        """Each lane goes on from `after` by its chance, and the others start anew from the log."""
        logged = self._world.logged
        goes_on = torch.rand(self._count, generator=self._generator) < chances
        if not logged.runs_on:  # past the longest episode, the model would see such things as clocks run over
            goes_on &= after.ages[:, 0] < int(logged.dataset.episode_lengths.max())
        for kept, going, new in zip(self.now(), after, self._new(), strict=True):
            kept.copy_(torch.where(goes_on.view(-1, *[1] * (new.ndim - 1)), going.detach(), new))

    def _new(self) -> Lanes:
        lanes = Lanes.at(self._world, self._draw(self._count, self._generator), self._history)
        if not self._history:
            return lanes
        draws = torch.rand(self._count, 3, generator=self._generator)
        return lanes._replace(counts=takeover_counts(lanes.counts.clamp(max=self._history), draws, self._history))
