"""One update of a policy on imagined steps: the slope of a short rollout's return, followed back through the model."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uwcql.protos.policy_pb2 import Limit
from uwcql.protos.stated_limits import excess
from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.dynamics.checking import check
from uwcql.trainer.dynamics.rollouts import Lanes, Path, shares_before, unroll
from uwcql.trainer.dynamics.world import World
from uwcql.trainer.improving import losses
from uwcql.trainer.improving.running_lanes import RunningLanes
from uwcql.trainer.improving.values import Values
from uwcql.trainer.judging.judge import low_reward
from uwcql.trainer.optimizers.adam import Adam

# A robot's slopes turn to noise within a few impacts. A plant that needs a window answers late, and needs more steps.
STEPS, STEPS_WITH_A_WINDOW = 8, 16
# Where an episode can end, it looks further ahead, or speeding up until a fall some way off would seem worthwhile.
HORIZON, HORIZON_WITH_ENDINGS = 100, 300
ROWS_A_BATCH_ROW, ROWS_A_BATCH_ROW_WITH_HISTORY = 8, 4
# Each lane blends the members anew, and strays this many times as far from their mean as they do.
BLEND_SPREAD = 2.0
LEARNING_RATE, BETAS, SLOPE_LIMIT, RISING_SHARE = 1e-3, (0.7, 0.95), 3.0, 0.03
VALUE_UNIT, VALUE_ONLY_SHARE = 0.1, 0.1
# In an exact model, the tie to the clone has only this share of its strength. It has all of it from this roughness on.
EXACT_TIE, FULL_TIE_ROUGHNESS = 0.2, 0.2
# A log passes through an opening once an episode, so a rough model is at its worst there, and the tie is stronger.
OPENING_STEPS, OPENING_TIE = 100, 10.0
# With a history, each action follows from the last. On a plant that answers late, the values need this share of a
# usual move as noise to learn what another action would be worth.
ACTION_NOISE = 0.5
# Moving an actuator has a price, which rises until it travels at most this many times as far as in the log.
TRAVEL, PRICE_RATE, LOG_PRICE_RANGE = 2.0, 0.03, (-7.0, 2.0)
# Breaking a limit must be worse than any way of keeping it. So it ends in a reward this much below a low one, unless
# episodes can end, where a fall would then be a way out.
BREACH_COST = 1.0


class Improver:
    """Rewards are in units of their root mean square.

    Attributes:
        candidate: an agent with the improved actor.
        state: its `state_dict` is enough to resume exactly.
    """

    def __init__(self, cloned: Agent, world: World, limits: Sequence[Limit]) -> None:
        """`cloned` is on the CPU, and stays as it is. `limits` are those on observations."""
        config, logged, history = cloned.config, world.logged, cloned.layout.history
        self._world, self._cloned, self.candidate = world, cloned, copy.deepcopy(cloned)
        self._limits = [limit for limit in limits if not world.linear.replayed[limit.column]]
        self._generator = generator = torch.Generator().manual_seed(config.seed)
        self._actor = self.candidate.actor.requires_grad_(True)
        self._optimizer = Adam(self._actor, LEARNING_RATE, BETAS)
        # Rollouts need no gradient of the weights, so they run a copy that is already in the right precision.
        self._running, self._precision = copy.deepcopy(cloned.actor), getattr(torch, config.precision)
        for layer in (self._running.first, self._running.second):
            layer.to(self._precision)

        self._horizon = horizon = min(HORIZON_WITH_ENDINGS if world.can_end else HORIZON, 1 / (1 - config.discount))
        self._discount = 1 - 1 / horizon
        self._reward_unit = float(logged.rewards.square().mean().sqrt()) or 1.0
        rewards = logged.rewards / self._reward_unit
        self._low_value = low_reward(rewards) * horizon
        self._breach_value = self._low_value - BREACH_COST * horizon * (bool(self._limits) and not world.can_end)
        usual = float(rewards.mean() / (1 - self._discount * (1 - logged.terminals.float().mean())))
        ends = min(self._breach_value, float(rewards.min()) * horizon), float(rewards.max().relu()) * horizon
        self._values = Values(cloned.scales.state_size, usual, VALUE_UNIT * horizon, ends, generator)

        self._steps, roughness = STEPS_WITH_A_WINDOW if world.window else STEPS, check(world).roughness
        self._tie = config.tie_weight * min(1, EXACT_TIE + roughness / FULL_TIE_ROUGHNESS)
        self._opening_tie = 0 if logged.runs_on else OPENING_TIE * roughness
        rows = config.batch_size * (ROWS_A_BATCH_ROW_WITH_HISTORY if history else ROWS_A_BATCH_ROW)
        self._lanes = RunningLanes(world, max(2, rows // self._steps), history, generator)
        self._log_prices = torch.full_like(logged.usual_action, LOG_PRICE_RANGE[0])
        self._generator_state = generator.get_state()

        self.state = nn.ModuleDict(
            {"actor": self._actor, "optimizer": self._optimizer, "value": self._values, "lanes": self._lanes}
        )
        self.state.register_buffer("log_prices", self._log_prices)
        self.state.register_buffer("generator", self._generator_state)

    def update(self, progress: float) -> Metrics:
        """`progress` is the share of the updates that have been made."""
        self._generator.set_state(self._generator_state)
        lanes, config = self._lanes.now(), self._cloned.config
        acting = (progress - VALUE_ONLY_SHARE) / (1 - VALUE_ONLY_SHARE)
        probes = torch.zeros(self._steps, len(lanes.rows), len(self._log_prices), requires_grad=acting >= 0)
        path, after, states, noise = self._imagine(lanes, probes)
        assessed, moves = path.assessed, self._moves(lanes, path, noise)

        rewards = assessed.rewards / self._reward_unit - moves @ self._log_prices.exp() / len(self._log_prices)
        trust = losses.trust(assessed.doubts, assessed.beyond, config.doubt_weight / self._horizon, config.fence_weight)
        earned, going_on = losses.ended(rewards, 1 - assessed.endings, trust, self._low_value)
        if self._limits:
            within = losses.within_limits(self._excesses(path.next_observations))
            earned, going_on = losses.ended(earned, going_on, within, self._breach_value)
        decay = 1 - 0.8 / self._steps
        returns = losses.lambda_returns(earned, self._discount * going_on, self._values(states[1:]), decay)
        shares, seen = shares_before(going_on.detach()), states[:-1].detach()

        if acting >= 0:
            # With these weights, each step's action counts alike, though earlier returns take it in too.
            total = (1 - self._discount * decay) * (shares * returns).sum() + self._discount * decay * returns[0].sum()
            self._improve_actor(seen, torch.autograd.grad(total, probes)[0], shares, lanes, acting)
            too_far = (moves.detach().mean((0, 1)) / TRAVEL - 1).clamp(-1, 1)
            self._log_prices.add_(too_far, alpha=PRICE_RATE).clamp_(*LOG_PRICE_RANGE)
        self._values.fit(seen, returns.detach().nan_to_num(self._low_value), shares, progress)
        # A lane lasts about a horizon.
        self._lanes.go_on(after, shares[-1] * going_on[-1].detach() * (1 - self._steps / self._horizon))
        self._generator_state.copy_(self._generator.get_state())
        mean_reward = (shares * assessed.rewards.detach()).sum() / shares.sum()
        return {"imagined_reward": mean_reward, "imagined_trust": trust.detach()}

    def _imagine(self, lanes: Lanes, probes: Tensor) -> tuple[Path, Lanes, Tensor, Tensor]:
        """The path, the lanes after it, the states before and after each step, and the noise on the actions.

        `probes` are zeros that are added to the actions, so a gradient by them is one by each action.
        """
        agent, scales = self._cloned, self._cloned.scales
        with torch.no_grad():
            torch._foreach_copy_(list(self._running.parameters()), list(self._actor.parameters()))
        noise = torch.zeros_like(probes)
        if agent.layout.history and self._world.window:
            noise.normal_(generator=self._generator).mul_(ACTION_NOISE * scales.usual_moves())
        states, offsets = list[Tensor](), iter((probes + noise).unbind())

        def see(lanes: Lanes) -> Tensor:
            pasts = lanes.seen_past(agent.layout.past_size)
            states.append(scales.states(lanes.observations, pasts).to(self._precision))
            return pasts

        def act(lanes: Lanes) -> Tensor:
            pasts = see(lanes)
            return agent.applied(self._running(states[-1]) + next(offsets), pasts)

        blends = self._world.draw_blends(len(lanes.rows), BLEND_SPREAD, self._generator)
        path, after = unroll(self._world, lanes, act, self._steps, blends)
        see(after)
        return path, after, torch.stack(states), noise * (scales.action_high - scales.action_low) / 2

    def _moves(self, lanes: Lanes, path: Path, noise: Tensor) -> Tensor:
        """How far the policy moves each action in each step, as a multiple of the log's mean move."""
        logged = self._world.logged
        last = torch.cat([lanes.pasts[None, :, logged.observations.shape[1] : logged.step_size], path.actions[:-1]])
        knows_last = (lanes.counts[:, 1] + torch.arange(self._steps)[:, None] > 0).unsqueeze(2)
        return (path.actions - noise - last).abs() * (knows_last * logged.per_usual_move)

    def _excesses(self, observations: Tensor) -> Tensor:
        """How far each step lies past each limit, in deviations, as (steps, lanes, limits)."""
        deviations = self._world.logged.deviations
        return torch.stack([excess(limit, observations) / deviations[limit.column] for limit in self._limits], dim=2)

    def _improve_actor(self, states: Tensor, slopes: Tensor, shares: Tensor, lanes: Lanes, progress: float) -> None:
        openings = (1 - (lanes.ages.T + torch.arange(self._steps)[:, None]) / OPENING_STEPS).relu()
        ties = self._tie * shares * (1 + self._opening_tie * openings)
        rows, slopes = states.flatten(0, 1), losses.clipped_slopes(slopes.flatten(0, 1), SLOPE_LIMIT)
        with torch.no_grad():
            cloned_actions = self._cloned.actor(rows)
        self._optimizer.learning_rate.fill_(LEARNING_RATE * min(1, progress / RISING_SHARE + 0.02, 2 * (1 - progress)))
        self._optimizer.minimize(losses.tied_ascent_loss(self._actor(rows), slopes, cloned_actions, ties.flatten()))
