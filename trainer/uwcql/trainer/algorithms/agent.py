"""What an algorithm consists of, and the networks that its losses work on."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.evaluator.rollout import ChooseActions, roll_out
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.protos.stated_limits import action_limits
from uwcql.protos.tensors import Floats
from uwcql.trainer.algorithms import losses
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.windows import median_moves
from uwcql.trainer.networks.actors import Actor, BehaviourModel, GaussianActor, SteppingActor
from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.networks.layers import Dense
from uwcql.trainer.networks.limiter import Limiter
from uwcql.trainer.networks.past import last_actions_in
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.settings.config import TrainConfig

TWINS = 2
# With a history, a logged move counts as an outlier, an operator's say, beyond this share of the usual one.
# The median move never does, or a valve that moves a whole notch now and then would seem to stand still.
CLONING_TOLERANCE = 0.3

Metrics = dict[str, Tensor]
# A loss gives the scalar to minimise, and tensors of any shape whose means are logged under their names.
Loss = Callable[["Agent", Batch, torch.Generator], tuple[Tensor, Metrics]]


# Every algorithm with a critic loss reads these.
CRITIC_SETTINGS = (
    "actor_delay",
    "critic_learning_rate",
    "critic_return_preference",
    "layer_norm",
    "normalize_values",
    "discount",
    "trace_decay",
    "target_update_rate",
    "dropout_rate",
    "dropout_samples",
    "ensemble_size",
)


class Algorithm(NamedTuple):
    """An algorithm's losses and settings. Its `Agent` gets a network for each loss that it has.

    Attributes:
        actor: the kind of policy network.
        defaults: the settings in which it differs from `TrainConfig`'s defaults.
        own_settings: the settings that its losses read. Any other algorithm refuses them, unless it lists them too.
    """

    actor_loss: Loss
    critic_loss: Loss | None = None
    behaviour_loss: Loss | None = None
    actor: type[Actor] = Actor
    defaults: Mapping[str, Any] = {}
    own_settings: tuple[str, ...] = ()

    def lists(self, setting: str) -> bool:
        return setting in self.own_settings or (self.critic_loss is not None and setting in CRITIC_SETTINGS)


class Agent(nn.Module):
    """The networks of a run, with their scaling.

    `critics`, `target_critics` and `target_actor` exist only if `has_critics`.
    """

    def __init__(self, algorithm: Algorithm, config: TrainConfig, card: ModelCard) -> None:
        super().__init__()
        self.algorithm, self.config, self.has_critics = algorithm, config, algorithm.critic_loss is not None
        generator = torch.Generator().manual_seed(config.seed)
        self.scales = Scales(card.observation_size, card.action_low[:], card.action_high[:], card.history)
        self.limiter = Limiter(card) if action_limits(card) else None
        self.layout, sizes = MemoryLayout(card), (self.scales.state_size, card.action_size)
        self.actor = (
            SteppingActor(self.scales, config.actor_width, generator)
            if card.history and algorithm.actor is Actor
            else algorithm.actor(*sizes, config.actor_width, generator)
        )
        if self.has_critics:
            members = config.ensemble_size or TWINS
            self.critics = Critics(members, sum(sizes), config.critic_width, config.layer_norm, generator)
            self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
            self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        layer = self.critics.first if self.has_critics else Dense(TWINS, sum(sizes), config.critic_width, generator)
        self._feature_layers = [layer]  # in a list, which keeps it out of the checkpoint
        self.behaviour = BehaviourModel(*sizes, config.actor_width, generator) if algorithm.behaviour_loss else None

    def feature_layer(self) -> Dense:
        """What the detector measures novelty in: a copy of the first critic's first layer, or else a random layer."""
        return self._feature_layers[0].member(0)

    def fit_scales(self, dataset: Dataset) -> None:
        self.scales.fit(dataset, self.config.normalize_values)
        actors = [network for network in self.children() if isinstance(network, SteppingActor)]
        if actors:
            actions = self.scales.normalize_actions(torch.from_numpy(dataset.actions)).numpy()
            notches = torch.from_numpy(median_moves(np.diff(actions, axis=0))).float()
        for actor in actors:
            actor.usual_moves.copy_(self.scales.usual_moves())
            actor.tolerances.copy_(notches.maximum(CLONING_TOLERANCE * actor.usual_moves))

    def cloning_loss(self, actions: Tensor, wanted_actions: Tensor) -> Tensor:
        if isinstance(self.actor, SteppingActor):
            return losses.robust_cloning_loss(actions, wanted_actions, self.actor.tolerances)
        return losses.cloning_loss(actions, wanted_actions)

    def act(self, observations: Tensor, pasts: Tensor | None) -> Tensor:
        """The policy's actions. All is in the environment's units."""
        return self.applied(self.actor(self.scales.states(observations, pasts)), pasts)

    def applied(self, normalized_actions: Tensor, pasts: Tensor | None) -> Tensor:
        """An actor's outputs in the environment's units, and within the stated limits."""
        actions, past = self.scales.restore_actions(normalized_actions), self.scales.past
        last = (past.last_actions(pasts), pasts[:, -1:]) if past and pasts is not None else ()
        return self.limiter(actions, *last) if self.limiter else actions

    def target_actions(self, states: Tensor) -> Tensor:
        """The target actor's actions, normalised, and within the stated limits."""
        actions: Tensor = self.target_actor(states)
        if not self.limiter:
            return actions
        scales, known = self.scales, tuple[Tensor, ...]()
        if scales.past:
            last, is_unknown = last_actions_in(states, len(scales.observation_scale), len(scales.action_low))
            known = scales.restore_actions(last), 1 - is_unknown
        return scales.normalize_actions(self.limiter(scales.restore_actions(actions), *known))

    @torch.no_grad()
    def choose(self, observations: Floats, pasts: Floats | None = None) -> Floats:
        """`act`, on arrays."""
        on_device = partial(torch.as_tensor, dtype=torch.float32, device=self.scales.action_low.device)
        return self.act(on_device(observations), None if pasts is None else on_device(pasts)).cpu().numpy()

    def chooser(self) -> ChooseActions:
        """`choose` for one call of `roll_out`. It remembers each episode's past."""
        layout, pasts = self.layout, dict[int, Floats]()
        places, blank = layout.next_past_places(), np.zeros(layout.past_size, np.float32)

        def choose(observations: Floats, lanes: list[int]) -> Floats:
            before = np.array([pasts.get(lane, blank) for lane in lanes])
            actions = self.choose(observations, before)
            pasts.update(zip(lanes, layout.join(observations, actions, pasts=before)[:, places], strict=True))
            return actions

        return choose if layout.history else lambda observations, _: self.choose(observations)

    def returns(self, environment: Environment, seeds: Sequence[int]) -> list[float]:
        """What the policy earns in one episode for each seed."""
        return [episode.total_reward for episode in roll_out(environment, seeds, self.chooser())]

    def sample_actions(
        self, observations: Tensor, generator: torch.Generator, count: int = 1, target: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Actions and their log densities, from `GaussianActor.sample` of the actor or its target."""
        actor = self.target_actor if target else self.actor
        assert isinstance(actor, GaussianActor)
        return actor.sample(observations, count, generator)
