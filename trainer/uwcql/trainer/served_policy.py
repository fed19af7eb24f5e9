"""The torch module that becomes the policy file."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.client.policy import Q_OUTPUTS, Step
from uwcql.trainer.agent import Agent
from uwcql.trainer.novelty import Calibration, FeatureDistance
from uwcql.trainer.scales import plausible_range

# The share of a run's sample that calibrates `uncertainty`. The rest fits `novelty`.
CALIBRATION_SHARE = 1 / 3


class ServedPolicy(nn.Module):
    """Actions and their scores, in the environment's units, fitted on a shuffled sample of the training data."""

    masks: Tensor

    @torch.no_grad()
    def __init__(self, agent: Agent, observations: Tensor, actions: Tensor) -> None:
        super().__init__()
        config = agent.config
        self.scales, self.actor, self.critics = agent.scales, agent.actor, agent.critics
        self.behaviour = agent.behaviour
        self.absent_outputs = () if agent.algorithm.critic_loss else Q_OUTPUTS
        self.output_names = [name for name in Step._fields if name not in self.absent_outputs]
        self.dropout_samples = 0 if self.absent_outputs or config.ensemble_size else config.dropout_samples
        # The masks are constants because onnxruntime deletes Dropout nodes. The first keeps every unit, and gives Q.
        generator = torch.Generator().manual_seed(config.seed)
        masks = self.critics.draw_masks(self.dropout_samples, config.dropout_rate, generator)
        self.register_buffer("masks", functional.pad(masks, (0, 0, 1, 0), value=1))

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
        """`output_names`, in order. With no rows in `proposed_action`, the scores are of the policy's own actions."""
        observations = self.scales.normalize_observations(observation)
        own_actions = self.actor(observations)
        scored = torch.cat([self.scales.normalize_actions(proposed_action), own_actions])[: observation.shape[0]]

        products = self.critics.first_products(observations, scored)
        q_outputs = () if self.absent_outputs else self._q_outputs(observations, scored, products)
        novelty = self.distance(_features(products))
        return self.scales.restore_actions(own_actions), *q_outputs, novelty, self.calibration(novelty)

    def _q_outputs(self, observations: Tensor, actions: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
        masked = self.critics.with_masks(products, self.masks) * self.scales.reward_scale
        plain = masked[..., 0]
        value = plain.mean(0)
        if self.behaviour:
            value = value + self.behaviour(observations, actions) * self.scales.reward_scale
        if self.dropout_samples:
            return value, masked[..., 1:].var(-1, correction=0).mean(0)
        return value, plain.var(0, correction=0)


def _features(first_products: Tensor) -> Tensor:
    """One critic's first hidden layer, less LayerNorm's division, which would cap how far away an input can look."""
    products = first_products[0]
    return (products - products.mean(-1, keepdim=True)).relu()
