"""The part of a run that happens in its dynamics model: improving the cloned policy, and judging what to keep."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial

from torch import Tensor

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.stated_limits import observation_limits
from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.dynamics.checking import traces
from uwcql.trainer.dynamics.ensemble import Ensemble, Role
from uwcql.trainer.dynamics.history_choice import choose_history
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.rollouts import Lanes
from uwcql.trainer.hardware.cpu import using_threads
from uwcql.trainer.improving.improver import Improver
from uwcql.trainer.judging.choosing import prefers
from uwcql.trainer.judging.judge import Judge, Trial
from uwcql.trainer.judging.verdicts import estimate_from
from uwcql.trainer.runs.folder import Checkpoint, RunFolder
from uwcql.trainer.runs.judgement import Judgement, Kept
from uwcql.trainer.runs.stored_dynamics import kept_part
from uwcql.trainer.settings.config import FENCE_WEIGHT

_PREFIX = "improver."


class Modelling:
    """It runs on the CPU, wherever the agent is. It makes the steps in `imagined`, and judges at `last_step`."""

    def __init__(self, agent: Agent, card: ModelCard, logged: Logged, run: RunFolder) -> None:
        self._agent, self._card, self._logged, self._run = agent, card, logged, run
        self.imagined = agent.config.imagined_steps
        self.last_step = self.imagined[-1] if self.imagined else agent.config.steps
        self._limits = observation_limits(card)
        self._member_steps = max(1, round(agent.config.model_share * agent.config.steps))
        self._ensemble: Ensemble | None = None
        self._improver: Improver | None = None
        self._judge: Judge | None = None
        self._stored: dict[str, Tensor] = {}

    def tensors(self) -> Mapping[str, Tensor]:
        return self._improver.state.state_dict(prefix=_PREFIX) if self._improver else self._stored

    def restore(self, checkpoint: Checkpoint) -> None:
        self._stored = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(_PREFIX)}

    @contextmanager
    def fitting(self, stop: threading.Event) -> Iterator[None]:
        """Fit the model on the run's spare threads, for as long as the block lasts."""
        config, card = self._agent.config, self._card
        roles: list[Role] = ["teacher", "judge"] if self.imagined else ["judge"]
        self._ensemble = Ensemble(
            self._logged,
            card,
            roles,
            looks_back=self._data_history > 0,
            steps=self._member_steps,
            seed=config.seed,
            threads=config.threads,
            keep=partial(kept_part, self._run),
            stop=stop,
        )
        with self._ensemble:
            yield

    def is_busy(self) -> bool:
        return self._ensemble is not None and self._ensemble.is_busy()

    def shown_agent(self) -> Agent:
        """The agent whose score a learning curve should show."""
        return self._improver.candidate if self._improver else self._agent

    def wait_for(self, step: int) -> None:
        """Wait for the models that this step needs. Raises `Stopped` if the run is stopped first."""
        assert self._ensemble
        if step in self.imagined and not self._improver:
            with using_threads(1):
                self._improver = Improver(self._on_cpu(), self._ensemble.world("teacher"), self._limits)
            if self._stored:
                Checkpoint(step, 0, self._stored).load_into(self._improver.state, _PREFIX)
        if step == self.last_step:
            with using_threads(1):
                world, seed = self._ensemble.world("judge"), self._agent.config.seed
                self._judge = Judge(world, self._card, self._data_history, 1, self._member_steps, seed)

    def imagine(self, step: int) -> Metrics:
        assert self._improver
        return self._improver.update(self.imagined.index(step) / len(self.imagined))

    def conclude(self) -> None:
        """Judge the policies, and give the agent the improved one if that is surely better."""
        judge, cloned, fence_weight = self._judge, self._on_cpu(), self._agent.config.fence_weight
        assert judge
        kept: Kept | None = None

        def run(agent: Agent, is_shaken: bool = False, fence_weight: float = fence_weight) -> Trial:
            return self._trial(agent, judge, fence_weight, is_shaken)

        with using_threads(1):
            chosen, trial, why = cloned, run(cloned), None
            if self._improver:
                bold = run(candidate := self._improver.candidate)
                improved, why = prefers(
                    bold, trial, judge, lambda: (run(candidate, is_shaken=True), run(cloned, is_shaken=True))
                )
                kept, chosen, trial = ("improved", candidate, bold) if improved else ("cloned", cloned, trial)
                for network in (self._agent.actor, self._agent.target_actor):
                    network.load_state_dict(chosen.actor.state_dict())
            if fence_weight != FENCE_WEIGHT:  # a user may choose to risk more, but the verdict stays the same for all
                trial = run(chosen, fence_weight=FENCE_WEIGHT)
            estimate, shown = estimate_from(trial, judge), traces(judge.world, self._card.observation_names)
        Judgement(kept=kept, why=why, estimate=estimate, check=judge.check, traces=shown).write(self._run)
        self._improver, self._judge, self._stored = None, None, {}

    @cached_property
    def _data_history(self) -> int:
        """The history that the data calls for. The policy may have been given another."""
        card = self._card
        is_chosen = not (card.training.history_was_given or self._agent.config.max_moves)
        return card.history if is_chosen else choose_history(self._logged.dataset, card.observation_names).steps

    def _on_cpu(self) -> Agent:
        return copy.deepcopy(self._agent).cpu().requires_grad_(False)

    def _trial(self, agent: Agent, judge: Judge, fence_weight: float, is_shaken: bool) -> Trial:
        def act(lanes: Lanes) -> Tensor:
            return agent.act(lanes.observations, lanes.seen_past(agent.layout.past_size))

        return judge.run(act, agent.layout.history, self._limits, fence_weight, is_shaken)
