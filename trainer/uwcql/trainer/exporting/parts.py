"""The three networks of a policy file, as torch modules. Each becomes a graph, and works in the environment's units.

None reads another's hidden layers, so one can be left out, or come from elsewhere.
"""

from collections.abc import Mapping

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from uwcql.client.policy import Q_OUTPUTS
from uwcql.protos.memory import COUNTS, MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.detector.novelty import Novelty
from uwcql.trainer.detector.surprise import Surprise
from uwcql.trainer.graphs.tracing import Part, trace
from uwcql.trainer.networks.scales import Scales


class ActorPart(Part):
    outputs = ("action",)

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.inputs = ("observation", *_if_history(agent.scales, "past"))

    def forward(self, observation: Tensor, past: Tensor | None = None) -> Tensor:
        """From (rows, observation size) and (rows, past size) to `action` (rows, action size)."""
        return self.agent.act(observation, past)


class CriticPart(Part):
    outputs = Q_OUTPUTS
    masks: Tensor

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        config = agent.config
        self.scales, self.critics, self.behaviour = agent.scales, agent.critics, agent.behaviour
        self.inputs = ("observation", "scored_action", *_if_history(agent.scales, "past"))
        self.dropout_samples = 0 if config.ensemble_size else config.dropout_samples
        # The masks are constants because onnxruntime deletes Dropout nodes. The first keeps every unit, and gives Q.
        generator = torch.Generator().manual_seed(config.seed)
        masks = self.critics.draw_masks(self.dropout_samples, config.dropout_rate, generator)
        self.register_buffer("masks", functional.pad(masks, (0, 0, 1, 0), value=1))

    def forward(self, observation: Tensor, scored_action: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From (rows, size) each to `q_value` and `q_variance`, both (rows,)."""
        inputs = self.scales.states(observation, past), self.scales.normalize_actions(scored_action)
        masked = self.critics.with_masks(self.critics.first_products(*inputs), self.masks) * self.scales.reward_scale
        plain = masked[..., 0]
        value = plain.mean(0)
        if self.behaviour:
            value = value + self.behaviour(*inputs) * self.scales.reward_scale
        if self.dropout_samples:
            samples = masked[..., 1:]
            return value, (samples - samples.mean(-1, keepdim=True)).square().mean((0, 2))
        return value, plain.var(0, correction=0)


class DetectorPart(Part):
    outputs = ("novelty", "surprise")

    def __init__(self, novelty: Novelty, surprise: Surprise) -> None:
        super().__init__()
        self.novelty, self.surprise = novelty, surprise
        pasts = _if_history(novelty.scales, "past", "last_past")
        self.inputs = ("observation", "scored_action", "last_observation", "last_action", *pasts)

    def forward(
        self,
        observation: Tensor,
        scored_action: Tensor,
        last_observation: Tensor,
        last_action: Tensor,
        past: Tensor | None = None,
        last_past: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`novelty` (rows,), and `surprise` (remembered rows, observation size + action size).

        The last step is remembered for all the rows, or for none.
        """
        step = last_observation, last_action, observation[: last_observation.shape[0]]
        if last_past is None:
            return self.novelty(observation, scored_action), self.surprise(*step)
        surprise = self.surprise(*step, self.novelty.scales.past_features(last_observation, last_past))
        # A count of -1 means that the memory has no step, though it may have the action in force.
        has_step = (last_past[:, -COUNTS:-1] + 1).clamp(0, 1)
        return self.novelty(observation, scored_action, past), surprise * has_step


def _if_history(scales: Scales, *names: str) -> tuple[str, ...]:
    return names if scales.past else ()


def trace_parts(parts: Mapping[str, Part], card: ModelCard) -> dict[str, onnx.GraphProto]:
    shapes = {
        "observation": ("batch", card.observation_size),
        "scored_action": ("batch", card.action_size),
        "last_observation": ("remembered", card.observation_size),
        "last_action": ("remembered", card.action_size),
        "past": ("batch", MemoryLayout(card).past_size),
        "last_past": ("remembered", MemoryLayout(card).past_size),
    }
    return trace(parts, shapes)
