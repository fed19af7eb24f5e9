"""The part of a run that happens in its dynamics model: improving the cloned policy, and judging what to keep."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.algorithms.agent import Agent, Metrics
from uwcql.trainer.dynamics.checking import traces
from uwcql.trainer.dynamics.ensemble import Ensemble, Role
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.rollouts import Lanes
from uwcql.trainer.hardware.cpu import using_threads
from uwcql.trainer.improving.improver import Improver
from uwcql.trainer.judging.judge import Judge, Trial
from uwcql.trainer.judging.verdicts import estimate_from, prefers
from uwcql.trainer.runs.folder import Checkpoint, RunFolder
from uwcql.trainer.runs.judgement import Judgement, Kept
from uwcql.trainer.runs.stored_dynamics import kept_part

_PREFIX = "improver."


class Modelling:
    """It runs on the CPU, wherever the agent is. It makes the steps in `imagined`, and judges at `last_step`."""

    def __init__(self, agent: Agent, card: ModelCard, logged: Logged, run: RunFolder) -> None:
        self._agent, self._card, self._logged, self._run = agent, card, logged, run
        self.imagined = agent.config.imagined_steps
        self.last_step = self.imagined[-1] if self.imagined else agent.config.steps
        self._ensemble: Ensemble | None = None
        self._improver: Improver | None = None
        self._judge: Judge | None = None
        self._stored: dict[str, Tensor] = {}

    def tensors(self) -> Mapping[str, Tensor]:
        return self._improver.state_dict(prefix=_PREFIX) if self._improver else self._stored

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
            looks_back=None if card.training.history_was_given else card.history > 0,
            steps=max(1, round(config.model_share * config.steps)),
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
                self._improver = Improver(self._on_cpu(), self._ensemble.world("teacher"))
            if self._stored:
                Checkpoint(step, 0, self._stored).load_into(self._improver, _PREFIX)
        if step == self.last_step:
            with using_threads(1):
                self._judge = Judge(self._ensemble.world("judge"), discount=1, seed=self._agent.config.seed)

    def imagine(self, step: int) -> Metrics:
        assert self._improver
        return self._improver.update(self.imagined.index(step) / len(self.imagined))

    def conclude(self) -> None:
        """Judge the policies, and give the agent the improved one if that is surely better."""
        judge = self._judge
        assert judge
        kept: Kept | None = None
        with using_threads(1):
            trial, why = _trial(self._on_cpu(), judge), None
            if self._improver:
                bold = _trial(self._improver.candidate, judge)
                improved, why = prefers(bold, trial, judge)
                kept = "improved" if improved else "cloned"
                actor, trial = (self._improver.actor, bold) if improved else (self._agent.actor, trial)
                for network in (self._agent.actor, self._agent.target_actor):
                    network.load_state_dict(actor.state_dict())
            shown = traces(judge.world, self._card.observation_names)
        estimate = estimate_from(trial, judge)
        Judgement(kept=kept, why=why, estimate=estimate, check=judge.check, traces=shown).write(self._run)
        self._improver, self._judge, self._stored = None, None, {}

    def _on_cpu(self) -> Agent:
        return copy.deepcopy(self._agent).cpu().requires_grad_(False)


@torch.no_grad()
def _trial(agent: Agent, judge: Judge) -> Trial:
    def act(lanes: Lanes) -> Tensor:
        states = agent.scales.states(lanes.observations, lanes.seen_past(agent.layout.past_size))
        return agent.scales.restore_actions(agent.actor(states))

    return judge.run(act, agent.layout.history)
