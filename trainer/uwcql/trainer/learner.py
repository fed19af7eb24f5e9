"""One UWCQL update, and all the state that it changes."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer import losses
from uwcql.trainer.adam import Adam
from uwcql.trainer.config import TrainConfig
from uwcql.trainer.networks import TWINS, Actor, Critics
from uwcql.trainer.replay import Batch
from uwcql.trainer.scales import Scales


class Learner(nn.Module):
    """Its `state_dict` and the state of the random generator are enough to resume exactly."""

    def __init__(self, config: TrainConfig, card: ModelCard) -> None:
        super().__init__()
        self.config = config
        generator = torch.Generator().manual_seed(config.seed)
        sizes = (card.observation_size, card.action_size, config.hidden_size)
        self.scales = Scales(card.observation_size, card.action_low[:], card.action_high[:])
        self.actor = Actor(*sizes, generator)
        self.critics = Critics(*sizes, generator)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = Adam(self.actor)
        self.critic_optimizer = Adam(self.critics)
        self._online_weights: list[Tensor] = [*self.actor.parameters(), *self.critics.parameters()]
        self._target_weights: list[Tensor] = [*self.target_actor.parameters(), *self.target_critics.parameters()]

    def start_values_at(self, value: float) -> None:
        """Spare the critics the thousands of updates that it takes to grow from 0 to the right size."""
        for critics in (self.critics, self.target_critics):
            nn.init.constant_(critics.output.bias, value)

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict({name: tensors[name] for name in self.state_dict()})
        except (KeyError, RuntimeError):
            raise UwcqlError("The run's checkpoint does not match its config.toml and card.json.") from None

    @torch.no_grad()
    def act(self, observations: Tensor) -> Tensor:
        """The policy in the environment's units."""
        return self.scales.restore_actions(self.actor(self.scales.normalize_observations(observations)))

    def update(self, batch: Batch, step: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Make update number `step`, counted from 1. The returned metrics stay on the device."""
        config = self.config
        metrics = self._update_critics(batch, generator)
        if step % config.actor_delay == 0:
            actions = self.actor(batch.observations)
            values = self.critics(batch.observations, actions).amin(0)
            loss = losses.actor_loss(values, actions, batch.actions, config.cloning_weight)
            decay = (1 + math.cos(math.pi * step / (config.steps + 1))) / 2
            self.actor_optimizer.minimize(loss, config.actor_learning_rate * decay)
            with torch.no_grad():
                torch._foreach_lerp_(self._target_weights, self._online_weights, config.target_update_rate)
            metrics["actor_loss"] = loss.detach()
        return metrics

    def _update_critics(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        config = self.config
        rows = len(batch.actions)
        # The penalty is the costly term, so it is estimated on the first rows alone, which are as random as any.
        penalized = math.ceil(config.penalized_share * rows)
        penalized_observations = batch.observations[:penalized]

        with torch.no_grad():
            # Each target network makes one pass, over s' and the penalized s together.
            states = torch.cat([batch.next_observations, penalized_observations])
            next_actions, policy_actions = self.target_actor(states).split([rows, penalized])
            noise = torch.empty_like(next_actions).normal_(0, config.target_noise, generator=generator)
            next_actions.add_(noise.clamp_(-config.target_noise_clip, config.target_noise_clip)).clamp_(-1, 1)
            target_values, variance = self.target_critics.with_variance(
                states, torch.cat([next_actions, batch.actions[:penalized]]), config.dropout_rate
            )
            targets = losses.bellman_target(batch.rewards, batch.continues, target_values[:, :rows], config.discount)
            rivals = self._draw_rival_actions(penalized_observations, policy_actions, generator)

            next_variance, data_variance = variance.mean(0).split([rows, penalized])
            target_weights: Tensor | float = 1.0
            gap_weights: Tensor | float = config.conservative_weight
            if config.uncertainty_weights:
                target_weights = losses.bellman_weights(next_variance)
                gap_weights = config.conservative_weight * losses.penalty_weights(data_variance)

        # One pass for the data's actions and the rivals: (twins, rows + penalized).
        observations = torch.cat([batch.observations, penalized_observations]).expand(TWINS, -1, -1)
        actions = torch.cat([batch.actions.expand(TWINS, -1, -1), rivals], dim=1)
        values, rival_values = self.critics(observations, actions).split([rows, penalized], dim=1)
        gaps = rival_values - values[:, :penalized]
        loss = losses.critic_loss(values, targets, target_weights, gaps, gap_weights)
        self.critic_optimizer.minimize(loss, config.critic_learning_rate)
        return {
            "critic_loss": loss.detach(),
            "q_value": values.detach(),
            "q_gap": gaps.detach(),
            "q_variance": data_variance,
        }

    def _draw_rival_actions(self, observations: Tensor, policy_actions: Tensor, generator: torch.Generator) -> Tensor:
        """For each twin and row, one action whose Q has the gradient of `logsumexp_a Q(s, a)` in expectation."""
        config = self.config
        rows, size = policy_actions.shape
        count = config.sampled_actions
        centres = policy_actions.unsqueeze(1)
        uniform = centres.new_empty(rows, count // 2, size).uniform_(-1, 1, generator=generator)
        nearby = torch.empty_like(uniform).normal_(0, config.sample_noise, generator=generator).add_(centres)
        samples = torch.cat([uniform, nearby.clamp_(-1, 1)], dim=1)  # (rows, count, size)

        repeated = observations.unsqueeze(1).expand(-1, count, -1).flatten(0, 1)
        values = self.critics(repeated, samples.flatten(0, 1)).view(TWINS, rows, count)
        logits = values - losses.proposal_log_density(samples, centres, config.sample_noise)
        drawn = losses.softmax_draw(logits, torch.empty_like(logits).uniform_(generator=generator))
        return samples[torch.arange(rows, device=samples.device), drawn]
