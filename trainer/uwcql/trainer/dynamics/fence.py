"""How far an imagined step lies outside all that the log has seen. No model can be trusted there, however sure."""

import torch
from torch import Tensor

from uwcql.trainer.dynamics.logged import Logged

LANDMARKS, MEASURED_ROWS = 512, 20_000
# The logged observations lie this near a landmark, but for one in a thousand.
NEAR_SHARE = 0.999
# One lucky reward in this share of steps does not count as seen.
TOP_SHARE = 1e-4
# Nothing shows what an actuator does that the log never moved. Moving it by its whole range counts as this far out.
NEVER_MOVED = 10


class Fence:
    def __init__(self, logged: Logged, predicted: Tensor, action_ranges: Tensor) -> None:
        """Only the observations flagged in `predicted` can stray."""
        self._logged, self._scale = logged, predicted / logged.deviations
        sound, generator = torch.nonzero(logged.sound).squeeze(1), torch.Generator().manual_seed(0)
        rows = sound[torch.randperm(len(sound), generator=generator)[: LANDMARKS + MEASURED_ROWS]]
        points = self._scaled(logged.next_observations[rows])
        self._landmarks, others = points.tensor_split([max(1, min(LANDMARKS, len(rows) // 4))])
        self._near = float(self._distances(others).quantile(NEAR_SHARE)) if len(others) else 0
        is_fixed = (logged.actions == logged.actions[0]).all(0) & (action_ranges > 0)
        self._never_moved = torch.where(is_fixed, NEVER_MOVED / action_ranges, 0)
        rewards = logged.rewards[logged.sound]
        self._top_reward = rewards.topk(1 + int(TOP_SHARE * len(rewards))).values[-1]
        self._reward_unit = float(rewards.std(correction=0)) or 1.0

    def __call__(self, observations: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """As (rows,): the sum of how far each sensor and the reward lie past the logged range, in deviations.

        Within that range there may be holes, such as an obstacle. So a distance from the logged states counts too.
        """
        outside = (observations - self._logged.greatest).relu() + (self._logged.least - observations).relu()
        beyond = outside @ self._scale + (rewards - self._top_reward).relu() / self._reward_unit
        beyond = beyond + (actions - self._logged.actions[0]).abs() @ self._never_moved
        return beyond + (self._distances(self._scaled(observations)) / self._near - 1).relu() if self._near else beyond

    def _scaled(self, observations: Tensor) -> Tensor:
        return (observations - self._logged.least) * self._scale

    def _distances(self, points: Tensor) -> Tensor:
        """From each point to the nearest landmark."""
        marks = self._landmarks
        nearest = torch.addmm(marks.square().sum(1), points.detach(), marks.T, alpha=-2).numpy().argmin(1)
        distances: Tensor = torch.linalg.vector_norm(points - marks[nearest], dim=1)
        return distances
