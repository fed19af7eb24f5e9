"""The torch module that becomes the policy file."""

import torch
from torch import Tensor, nn

from uwcql.trainer.learner import Learner
from uwcql.trainer.networks import draw_masks
from uwcql.trainer.novelty import Calibration, FeatureDistance
from uwcql.trainer.scales import plausible_range

# The share of a run's sample that calibrates `uncertainty`. The rest fits `novelty`.
CALIBRATION_SHARE = 1 / 3


class ServedPolicy(nn.Module):
    """Actions and their scores, in the environment's units, fitted on a shuffled sample of the training data."""

    masks: Tensor

    @torch.no_grad()
    def __init__(self, learner: Learner, observations: Tensor, actions: Tensor) -> None:
        super().__init__()
        config = learner.config
        self.scales, self.actor, self.critics = learner.scales, learner.actor, learner.critics
        # The masks are constants because onnxruntime deletes Dropout nodes. The first keeps every unit, and gives Q.
        generator = torch.Generator().manual_seed(config.seed)
        masks = draw_masks(config.dropout_samples, config.hidden_size, config.dropout_rate, generator)
        self.register_buffer("masks", torch.cat([torch.ones_like(masks[:, :, :1]), masks], dim=2))

        # A glitch in the log must not make the same glitch look familiar in service.
        is_sound = (observations == observations.clamp(*plausible_range(observations))).all(1)
        observations = self.scales.normalize_observations(observations[is_sound])
        actions = self.scales.normalize_actions(actions[is_sound]).clamp(-1, 1)
        self.calibration_rows = max(1, int(CALIBRATION_SHARE * len(actions)))
        fitted = slice(min(self.calibration_rows, len(actions) - 1), None)
        self.distance = FeatureDistance(_features(self.critics.first_products(observations[fitted], actions[fitted])))
        healthy = observations[: self.calibration_rows]
        own_products = self.critics.first_products(healthy, self.actor(healthy))
        self.calibration = Calibration(self.distance(_features(own_products)))

    def forward(self, observation: Tensor, proposed_action: Tensor) -> tuple[Tensor, ...]:
        """The fields of `Step`. With no rows in `proposed_action`, the scores are of the policy's own actions."""
        observations = self.scales.normalize_observations(observation)
        own_actions = self.actor(observations)
        scored = torch.cat([self.scales.normalize_actions(proposed_action), own_actions])[: observation.shape[0]]

        products = self.critics.first_products(observations, scored)
        values = self.critics.with_masks(products, self.masks) * self.scales.reward_scale
        q_value = values[..., 0].mean(0)
        q_variance = values[..., 1:].var(-1, correction=0).mean(0)
        novelty = self.distance(_features(products))
        return self.scales.restore_actions(own_actions), q_value, q_variance, novelty, self.calibration(novelty)


def _features(first_products: Tensor) -> Tensor:
    """One critic's first hidden layer, less LayerNorm's division, which would cap how far away an input can look."""
    products = first_products[0]
    return (products - products.mean(-1, keepdim=True)).relu()
