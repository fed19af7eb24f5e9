"""A simulator learned from a log: half of the ensemble, with rewards, endings, and a measure of its own doubt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uwcql.trainer.dynamics.descent import FREEDOM
from uwcql.trainer.dynamics.fence import Fence
from uwcql.trainer.dynamics.formula_reward import FormulaReward
from uwcql.trainer.dynamics.linear import Linear
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.members import ROWS_AT_ONCE, means_and_deviations
from uwcql.trainer.dynamics.outcomes import Endings, Rewards
from uwcql.trainer.networks.layers import Smooth

CALIBRATED_ROWS, MAX_NOISE_ROWS, MAX_NOISE = 20_000, 200_000, 30
# Members that agree to within this share of the plant's own noise have nothing left to doubt.
LEAST_DISAGREEMENT = 0.2
# The more the members disagree, the more of their errors is their own, and not the plant's. This much always is.
LEAST_REAL_NOISE = 0.4
# A sensor saturates if this share of its readings lie right on its least or its greatest.
SATURATED_SHARE = 1e-3


class Prediction(NamedTuple):
    """What follows a step, and what `assess` needs to tell how sure that is."""

    next_observations: Tensor
    variables: Tensor
    outputs: Tensor  # (rows, members, 2 * observation size)


class Assessment(NamedTuple):
    """Each is (rows,).

    Attributes:
        endings: the chance that the step is its episode's last.
        doubts: the members' disagreement, which is about 1 or less on logged steps.
        beyond: see `Fence`.
    """

    rewards: Tensor
    endings: Tensor
    doubts: Tensor
    beyond: Tensor


class World:
    """Its noise is not drawn, but replayed: a rollout meets the errors that the model made along a logged stretch.

    So it has the plant's real disturbances and setpoints, and can be compared with what the log earned on that day.

    Attributes:
        can_end: whether the log has terminals.
        even_blend: the members' mean, in the form that `draw_blends` gives.
        real_noise: the share of that noise which the plant itself seems to have.
    """

    def __init__(
        self,
        logged: Logged,
        linear: Linear,
        data: tuple[Tensor, Tensor],
        members: Sequence[dict[str, Tensor]],
        rewards: dict[str, Tensor],
        endings: dict[str, Tensor],
        formula: FormulaReward | None,
        action_ranges: Tensor,
    ) -> None:
        """`data` is from `member_data`, and the next three are fitted networks' `state_dict`s."""
        self.logged, self.linear, self.formula, self.size = logged, linear, formula, len(members)
        self.window, self._precision = int(linear.window), data[0].dtype
        self._members, self._predicted = Smooth.joined(members, self._precision), (~linear.replayed).float()
        self._reward_network, self._ending_network = (
            Smooth.joined([each], torch.float32) for each in (rewards, endings)
        )
        self._rewards, self._endings = Rewards(logged), Endings(logged)
        self.can_end = self._endings.occur
        self._fence, self._replays = Fence(logged, self._predicted, action_ranges), bool(linear.replayed.any())
        self._products = torch.cat([linear.to_inputs, linear.to_changes], dim=1)
        self.even_blend = torch.full((self.size, 1, 1), 1 / self.size)
        self._reward_range = logged.rewards.aminmax()

        # Walker2d's speeds stop at 10, and a prediction past that would look like a state that the log never saw.
        ends, span = torch.stack([logged.least, logged.greatest]), logged.greatest - logged.least
        saturates = torch.stack([(logged.next_observations == end).float().mean(0) >= SATURATED_SHARE for end in ends])
        self._floor, self._ceiling = ends + ~saturates * torch.stack([-span, span])

        usable = logged.has_past(self.window) & logged.sound
        unseen = usable & logged.held_out
        rows = torch.nonzero(unseen if unseen.any() else usable).squeeze(1)
        rows = rows[:: 1 + len(rows) // CALIBRATED_ROWS]
        outputs = self._outputs(data[0][rows])
        self._shares = _worthwhile_shares(*means_and_deviations(outputs.mean(0)), data[1][rows])
        disagreement = float(self._disagreements(outputs.transpose(0, 1)).sqrt().mean())
        self._usual_doubt = max(LEAST_DISAGREEMENT, disagreement)
        self.real_noise = min(1, max(LEAST_REAL_NOISE, 1.2 - 2 * disagreement))
        noisy = logged.rows if self.window or self._replays else MAX_NOISE_ROWS
        errors = map(self._standard_errors, *(part[:noisy].split(ROWS_AT_ONCE) for part in data), strict=True)
        self._noise = torch.cat(list(errors)).clamp_(-MAX_NOISE, MAX_NOISE) * usable[:noisy, None]

    def draw_blends(self, lanes: int, spread: float, generator: torch.Generator) -> Tensor:
        """Weights (members, lanes, 1) that add up to 1. With a `spread` of 1, a lane strays as far as a member does."""
        draws = torch.randn(self.size, lanes, 1, generator=generator) * (spread / self.size**0.5)
        blends: Tensor = draws - draws.mean(0) + 1 / self.size
        return blends

    def predict(
        self,
        observations: Tensor,
        actions: Tensor,
        pasts: Tensor,
        ages: Tensor,
        rows: Tensor,
        blends: Tensor,
        noise: float,
    ) -> Prediction:
        """The step from each of `observations`, under the disturbances of these logged `rows`, times `noise`."""
        linear, variables = self.linear, self.linear.centred(observations, actions, pasts, ages)
        inputs, changes = (variables @ self._products).split([linear.to_inputs.shape[1], len(linear.units)], dim=1)
        outputs = self._outputs(inputs)
        means = (outputs[..., : len(linear.units)] * blends).sum(0)
        with torch.no_grad():  # or a policy would seek out the places where the model claims the least noise
            disturbances = means_and_deviations(outputs.mean(0))[1] * self._noise[rows % len(self._noise)]
            offsets = torch.addcmul(linear.usual_change, disturbances, linear.units, value=noise)
        following = torch.addcmul(observations + changes + offsets, means, self._shares * linear.units)
        if self._replays:
            following = torch.where(linear.replayed, self.logged.next_observations[rows], following)
        return Prediction(following.clamp(self._floor, self._ceiling), variables, outputs.transpose(0, 1))

    def assess(self, observations: Tensor, actions: Tensor, prediction: Prediction) -> Assessment:
        step = observations, actions, prediction.next_observations
        endings, (worst, best) = self._endings(self._ending_network, step[2]), self._reward_range
        if self.formula:
            rewards = self.formula(*step).nan_to_num(float(worst))
        else:
            rewards = self._rewards(self._reward_network, step, endings)
        # The members share the linear fit, so they would agree even where the log has left it undecided.
        leverage = (prediction.variables @ self.linear.to_leverage).square().sum(1)
        doubts = (self._disagreements(prediction.outputs) + leverage + 1e-12).sqrt() / self._usual_doubt
        beyond = self._fence(prediction.next_observations, actions, rewards)
        return Assessment(rewards.clamp(worst - 10 * (best - worst), best), endings, doubts, beyond)

    def _outputs(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._members(inputs.to(self._precision).expand(self.size, -1, -1))
        return outputs

    def _disagreements(self, outputs: Tensor) -> Tensor:
        """The members' variance over the predicted one, as (rows,). Raw, it would peak at every footfall."""
        means, deviations = outputs[..., : len(self._predicted)], means_and_deviations(outputs.detach().mean(1))[1]
        variances = (means - means.mean(1, keepdim=True)).square().mean(1) / deviations.square()
        return variances @ (self._predicted / self._predicted.sum())

    def _standard_errors(self, inputs: Tensor, targets: Tensor) -> Tensor:
        means, deviations = means_and_deviations(self._outputs(inputs).mean(0))
        return (targets - means * self._shares) / deviations


def _worthwhile_shares(means: Tensor, deviations: Tensor, targets: Tensor) -> Tensor:
    """For each column, how much of the members' prediction holds on unseen steps. On a linear plant it is noise."""
    weights = 1 / (deviations.square() + (targets - means).square() / FREEDOM)
    return ((weights * targets * means).sum(0) / (weights * means.square()).sum(0)).nan_to_num().clamp(0, 1)
