"""One update of a policy on imagined steps: the slope of a short rollout's return, followed back through the model."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.data.windows import takeover_counts
from uwcql.trainer.dynamics.checking import check
from uwcql.trainer.dynamics.logged import Draws
from uwcql.trainer.dynamics.rollouts import Lanes, Path, shares_before, unroll
from uwcql.trainer.dynamics.world import World
from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.improving import losses
from uwcql.trainer.judging.judge import low_reward
from uwcql.trainer.networks.layers import Smooth
from uwcql.trainer.optimizers.adam import Adam
from uwcql.trainer.optimizers.soap import Soap

# A robot's slopes turn to noise within a few impacts. A plant that needs a window answers late, and needs more steps.
STEPS, STEPS_WITH_A_WINDOW = 8, 16
# Where an episode can end, it looks further ahead, or speeding up until a fall some way off would seem worthwhile.
HORIZON, HORIZON_WITH_ENDINGS = 100, 300
ROWS_A_BATCH_ROW, ROWS_A_BATCH_ROW_WITH_HISTORY = 8, 4
# Each lane blends the members anew, and strays this many times as far from their mean as they do.
BLEND_SPREAD = 2.0
# A lane lasts about a horizon. Of the new ones, this share start at an episode's first step.
FIRST_SHARE = 0.15
LEARNING_RATE, BETAS, SLOPE_LIMIT, RISING_SHARE = 1e-3, (0.7, 0.95), 3.0, 0.03
VALUE_WIDTH, VALUE_RATE, VALUE_UNIT, VALUE_ONLY_SHARE = 128, 1e-2, 0.1, 0.1
# In an exact model, the tie to the clone has only this share of its strength. It has all of it from this roughness on.
EXACT_TIE, FULL_TIE_ROUGHNESS = 0.2, 0.2
# A log passes through an opening once an episode, so a rough model is at its worst there, and the tie is stronger.
OPENING_STEPS, OPENING_TIE = 100, 10.0
# With a history, each action follows from the last. On a plant that answers late, the values need this share of a
# usual move as noise to learn what another action would be worth.
ACTION_NOISE = 0.5
# Moving an actuator has a price, which rises until it travels at most this many times as far as in the log.
TRAVEL, PRICE_RATE, LOG_PRICE_RANGE = 2.0, 0.03, (-7.0, 2.0)


class Improver(nn.Module):
    """Its `state_dict` is enough to resume exactly. Rewards are in units of their root mean square."""

    log_prices: Tensor
    generator_state: Tensor

    def __init__(self, cloned: Agent, world: World) -> None:
        """`cloned` is on the CPU, and stays as it is."""
        super().__init__()
        config, logged = cloned.config, world.logged
        self._world, self._cloned, self._candidate = world, [cloned], [copy.deepcopy(cloned)]
        self._scales, self._history = [cloned.scales], cloned.layout.history
        self._generator = generator = torch.Generator().manual_seed(config.seed)
        self.actor = self._candidate[0].actor.requires_grad_(True)
        self.optimizer = Adam(self.actor, LEARNING_RATE, BETAS)
        self._precision = getattr(torch, config.precision)
        # Rollouts need no gradient of the weights, so they run a copy that is already in the right precision.
        self._running = [copy.deepcopy(self.actor).requires_grad_(False)]
        for layer in (self._running[0].first, self._running[0].second):
            layer.to(self._precision)

        horizon = min(HORIZON_WITH_ENDINGS if world.endings.occur else HORIZON, 1 / (1 - config.discount))
        self._horizon = horizon
        self._discount, self._value_unit = 1 - 1 / horizon, VALUE_UNIT * horizon
        self._value_precision = getattr(torch, cpu_precision())
        # Its last layer does not start at 0: SOAP would get no first basis for the others, and then a huge step.
        self.values = Smooth([cloned.scales.state_size, VALUE_WIDTH, VALUE_WIDTH, 1], generator)
        self.target_values = copy.deepcopy(self.values).requires_grad_(False)
        self.value_optimizer = Soap(list(self.values.parameters()), self._value_precision)
        self._reward_unit = float(logged.rewards.square().mean().sqrt()) or 1.0
        rewards = logged.rewards / self._reward_unit
        self._usual_value = float(rewards.mean() / (1 - self._discount * (1 - logged.terminals.float().mean())))
        self._value_range = [float(end) * horizon for end in (rewards.min().clamp(max=0), rewards.max().relu())]
        self._low_value = low_reward(rewards) * horizon

        self._steps = STEPS_WITH_A_WINDOW if world.window else STEPS
        self._has_openings = not logged.runs_on
        roughness = check(world).roughness
        self._tie = config.tie_weight * min(1, EXACT_TIE + roughness / FULL_TIE_ROUGHNESS)
        self._opening_tie = OPENING_TIE * roughness * self._has_openings
        weights = logged.episode_weights * logged.has_past(world.window)
        firsts = weights * (logged.ages == 0) * self._has_openings
        self._draw = Draws(
            weights / weights.sum() + firsts * (FIRST_SHARE / (1 - FIRST_SHARE) / firsts.sum().clamp(min=1e-30))
        )
        rows = config.batch_size * (ROWS_A_BATCH_ROW_WITH_HISTORY if self._history else ROWS_A_BATCH_ROW)
        for name, tensor in self._new_lanes(max(2, rows // self._steps))._asdict().items():
            self.register_buffer(f"lane_{name}", tensor)
        self.register_buffer("log_prices", torch.full_like(logged.usual_moves, LOG_PRICE_RANGE[0]))
        self.register_buffer("generator_state", generator.get_state())

    @property
    def candidate(self) -> Agent:
        """An agent with the improved actor."""
        return self._candidate[0]

    def update(self, progress: float) -> Metrics:
        """`progress` is the share of the updates that have been made."""
        self._generator.set_state(self.generator_state)
        lanes = Lanes(*(self.get_buffer(f"lane_{name}") for name in Lanes._fields))
        acting = (progress - VALUE_ONLY_SHARE) / (1 - VALUE_ONLY_SHARE)
        probes = torch.zeros(self._steps, len(lanes.rows), len(self.log_prices), requires_grad=acting >= 0)
        path, after, states, noise = self._imagine(lanes, probes)

        moves = self._moves(lanes, path, noise)
        rewards = path.assessed.rewards / self._reward_unit - moves @ self.log_prices.exp() / len(self.log_prices)
        trust = torch.ones_like(rewards)
        if self.candidate.config.trust_weights:
            trust = losses.trust(path.assessed.doubts, path.assessed.beyond, self._horizon)
        going_on, decay = trust * (1 - path.assessed.endings), 1 - 0.8 / self._steps
        next_values = self._values_of(self.target_values, states[1:]).clamp(*self._value_range)
        # Lost trust counts as an ending, after which a low reward comes for ever. So it needs no weight of its own.
        earned = trust * rewards + (1 - trust) * self._low_value
        returns = losses.lambda_returns(earned, self._discount * going_on, next_values, decay)
        shares, seen = shares_before(going_on.detach()), states[:-1].detach()

        metrics = {"imagined_reward": (shares * path.assessed.rewards).sum() / shares.sum(), "imagined_trust": trust}
        if acting >= 0:
            # With these weights, each step's action counts alike, though earlier returns take it in too.
            total = (1 - self._discount * decay) * (shares * returns).sum() + self._discount * decay * returns[0].sum()
            self._improve_actor(seen, torch.autograd.grad(total, probes)[0], shares, lanes, acting)
            excess = (moves.detach().mean((0, 1)) / TRAVEL - 1).clamp(-1, 1)
            self.log_prices.add_(excess, alpha=PRICE_RATE).clamp_(*LOG_PRICE_RANGE)
        self._improve_values(seen, returns.detach(), shares, progress)
        self._go_on(after, shares[-1] * going_on[-1].detach())
        self.generator_state.copy_(self._generator.get_state())
        return {name: values.detach() for name, values in metrics.items()}

    def _imagine(self, lanes: Lanes, probes: Tensor) -> tuple[Path, Lanes, Tensor, Tensor]:
        """The path, the lanes after it, the states before and after each step, and the noise on the actions.

        `probes` are zeros that are added to the actions, so a gradient by them is one by each action.
        """
        [scales], [actor], past_size = self._scales, self._running, self.candidate.layout.past_size
        with torch.no_grad():
            torch._foreach_copy_(list(actor.parameters()), list(self.actor.parameters()))
        noise = torch.zeros_like(probes)
        if self._history and self._world.window:
            noise.normal_(generator=self._generator).mul_(ACTION_NOISE * scales.usual_moves())
        states, offsets = list[Tensor](), iter((probes + noise).unbind())

        def state_of(lanes: Lanes) -> Tensor:
            states.append(scales.states(lanes.observations, lanes.seen_past(past_size)).to(self._precision))
            return states[-1]

        blends = self._world.draw_blends(len(lanes.rows), BLEND_SPREAD, self._generator)
        path, after = unroll(
            self._world,
            lanes,
            lambda now: scales.restore_actions(actor(state_of(now)) + next(offsets)),
            self._steps,
            blends,
        )
        state_of(after)
        return path, after, torch.stack(states), noise * (scales.action_high - scales.action_low) / 2

    def _moves(self, lanes: Lanes, path: Path, noise: Tensor) -> Tensor:
        """How far the policy moves each action in each step, as a multiple of the log's mean move."""
        logged = self._world.logged
        last = torch.cat([lanes.pasts[None, :, logged.observations.shape[1] : logged.step_size], path.actions[:-1]])
        knows_last = (lanes.counts[:, 1] + torch.arange(self._steps)[:, None] > 0).unsqueeze(2)
        inverses = torch.where(logged.usual_moves > 0, 1 / logged.usual_moves, 0)
        return (path.actions - noise - last).abs() * (knows_last * inverses)

    def _values_of(self, network: Smooth, states: Tensor) -> Tensor:
        outputs: Tensor = network(states.flatten(0, 1).to(self._value_precision))
        return outputs.view(states.shape[:2]) * self._value_unit + self._usual_value

    def _improve_actor(self, states: Tensor, slopes: Tensor, shares: Tensor, lanes: Lanes, progress: float) -> None:
        openings = (1 - (lanes.ages.T + torch.arange(self._steps)[:, None]) / OPENING_STEPS).relu()
        ties = self._tie * shares * (1 + self._opening_tie * openings)
        rows, slopes = states.flatten(0, 1), losses.clipped_slopes(slopes.flatten(0, 1), SLOPE_LIMIT)
        with torch.no_grad():
            cloned_actions = self._cloned[0].actor(rows)
        self.optimizer.learning_rate.fill_(LEARNING_RATE * min(1, progress / RISING_SHARE + 0.02, 2 * (1 - progress)))
        self.optimizer.minimize(losses.tied_ascent_loss(self.actor(rows), slopes, cloned_actions, ties.flatten()))

    def _improve_values(self, states: Tensor, returns: Tensor, shares: Tensor, progress: float) -> None:
        errors = (self._values_of(self.values, states) - returns.nan_to_num(self._low_value)) / self._value_unit
        loss = (shares * functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=3)).mean()
        rising = min(1, (int(self.value_optimizer.steps) + 1) / 10)
        self.value_optimizer.minimize(loss, VALUE_RATE * rising * (1 - 0.8 * progress))
        with torch.no_grad():
            torch._foreach_lerp_([*self.target_values.parameters()], [*self.values.parameters()], 0.5)

    def _new_lanes(self, count: int) -> Lanes:
        lanes = Lanes.at(self._world, self._draw(count, self._generator), self._history)
        if not self._history:
            return lanes
        draws = torch.rand(count, 3, generator=self._generator)
        return lanes._replace(counts=takeover_counts(lanes.counts.clamp(max=self._history), draws, self._history))

    def _go_on(self, after: Lanes, shares: Tensor) -> None:
        """Each lane goes on by the chance of its share that is left, and the others start anew from the log."""
        logged, count = self._world.logged, len(shares)
        goes_on = torch.rand(count, generator=self._generator) < shares * (1 - self._steps / self._horizon)
        if self._has_openings:  # past the longest episode, the model would see such things as clocks run over
            goes_on &= after.ages[:, 0] < int(logged.dataset.episode_lengths.max())
        for name, going, new in zip(Lanes._fields, after, self._new_lanes(count), strict=True):
            self.get_buffer(f"lane_{name}").copy_(
                torch.where(goes_on.view(-1, *[1] * (new.ndim - 1)), going.detach(), new)
            )
