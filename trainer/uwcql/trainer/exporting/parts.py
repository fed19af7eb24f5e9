"""The torch modules that become the policy file, and the file of an actor alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.client.policy import OUTPUTS, Q_OUTPUTS
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.detector.novelty import FeatureDistance
from uwcql.trainer.detector.surprise import Surprise
from uwcql.trainer.runs.kept_data import KeptData

INPUTS = ["observation", "proposed_action", "memory"]
NOVELTY_ROWS = 40_000


class ActorAlone(nn.Module):
    """From observations to actions, both in the environment's units."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.scales, self.actor = agent.scales, agent.actor

    def forward(self, observation: Tensor) -> Tensor:
        return self.scales.restore_actions(self.actor(self.scales.normalize_observations(observation)))


class ServedPolicy(nn.Module):
    """Actions and their scores, in the environment's units. Calibration adds the monitor to the exported graph."""

    masks: Tensor

    @torch.no_grad()
    def __init__(self, agent: Agent, sample: KeptData, surprise: Surprise) -> None:
        super().__init__()
        config = agent.config
        self.scales, self.actor, self.critics = agent.scales, agent.actor, agent.critics
        self.behaviour, self.surprise = agent.behaviour, surprise
        self.absent_outputs = () if agent.algorithm.critic_loss else Q_OUTPUTS
        self.output_names = [
            name for name in (*OUTPUTS[:-1], "surprise", "previous_evidence") if name not in self.absent_outputs
        ]
        self.dropout_samples = 0 if self.absent_outputs or config.ensemble_size else config.dropout_samples
        # The masks are constants because onnxruntime deletes Dropout nodes. The first keeps every unit, and gives Q.
        generator = torch.Generator().manual_seed(config.seed)
        masks = self.critics.draw_masks(self.dropout_samples, config.dropout_rate, generator)
        self.register_buffer("masks", functional.pad(masks, (0, 0, 1, 0), value=1))

        observations = self.scales.normalize_observations(sample.observations[:NOVELTY_ROWS])
        actions = self.scales.normalize_actions(sample.actions[:NOVELTY_ROWS]).clamp(-1, 1)
        self.distance = FeatureDistance(_features(self.critics.first_products(observations, actions)))

    def forward(self, observation: Tensor, proposed_action: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        """`output_names`, in order. With no rows in `proposed_action`, the scores are of the policy's own actions.

        A row of `memory` is the last observation, its action and the evidence so far. It too may have no rows.
        """
        observations = self.scales.normalize_observations(observation)
        own_actions = self.actor(observations)
        scored = torch.cat([self.scales.normalize_actions(proposed_action), own_actions])[: observation.shape[0]]

        products = self.critics.first_products(observations, scored)
        q_outputs = () if self.absent_outputs else self._q_outputs(observations, scored, products)
        novelty = self.distance(_features(products))
        sizes = observation.shape[1], own_actions.shape[1]
        *last_step, evidence = memory.split([*sizes, memory.shape[1] - sum(sizes)], dim=1)
        surprise = self.surprise(*last_step, observation[: memory.shape[0]])
        return self.scales.restore_actions(own_actions), *q_outputs, novelty, surprise, evidence

    def _q_outputs(self, observations: Tensor, actions: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
        masked = self.critics.with_masks(products, self.masks) * self.scales.reward_scale
        plain = masked[..., 0]
        value = plain.mean(0)
        if self.behaviour:
            value = value + self.behaviour(observations, actions) * self.scales.reward_scale
        if self.dropout_samples:
            samples = masked[..., 1:]
            return value, (samples - samples.mean(-1, keepdim=True)).square().mean((0, 2))
        return value, plain.var(0, correction=0)


def _features(first_products: Tensor) -> Tensor:
    """One critic's first hidden layer, less LayerNorm's division, which would cap how far away an input can look."""
    products = first_products[0]
    return (products - products.mean(-1, keepdim=True)).relu()
