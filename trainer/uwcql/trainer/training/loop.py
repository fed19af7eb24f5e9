"""The training loop: updates, with logging, evaluation, checkpoints and a watch for divergence."""

import copy
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from uwcql.evaluator import digits
from uwcql.evaluator.evaluation import can_run
from uwcql.protos.card import normalized_score
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.dynamics.ensemble import Stopped
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.hardware.cpu import keep_freed_memory, using_threads
from uwcql.trainer.hardware.cuda_graphs import GraphedUpdate
from uwcql.trainer.hardware.thread_choice import ThreadChoice
from uwcql.trainer.runs.folder import Checkpoint, RunFolder
from uwcql.trainer.runs.metrics_log import metrics_log
from uwcql.trainer.settings.automatic import MAX_AUTOMATIC_THREADS
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.training.divergence import divergence
from uwcql.trainer.training.learner import Learner, Parts
from uwcql.trainer.training.modelling import Modelling
from uwcql.trainer.training.replay import Replay

logger = logging.getLogger(__name__)

# Training's evaluations start at this seed, far from those of `uwcql evaluate`, which count up from 0.
FIRST_EVALUATION_SEED = 1_000_000
# An imagined update takes about this many times as long as another, so it is saved so much more often.
SLOWER = 10


class TrainingLoop:
    def __init__(self, config: TrainConfig, card: ModelCard, dataset: Dataset, held_out: Flags, run: RunFolder) -> None:
        """The dynamics model never sees the `held_out` steps. Nor do the actor and the critics, if the card says so."""
        whole, dataset = dataset, dataset.select(~held_out) if card.training.held_out_steps else dataset
        self._config, self._card, self._run = config, card, run
        self._step, self._seconds = 0, 0.0
        self._learner = Learner(config, card)
        self._agent = self._learner.agent
        self._agent.fit_scales(dataset)
        self._learner.to(config.device)
        # The seed is changed, so that batches do not repeat the numbers that drew the first weights.
        self._generator = torch.Generator(config.device).manual_seed(config.seed ^ 0x5EED)
        replay = Replay(dataset, self._agent.scales, config)
        if config.normalize_values and self._agent.has_critics:
            self._learner.start_values_at(replay.typical_value())
        update = partial(self._learner.update, replay=replay, generator=self._generator)
        self._update = GraphedUpdate(update) if config.device == "cuda" else update
        self._largest_reward = float(replay.steps.rewards.abs().max())
        self._evaluates = config.evaluation_episodes > 0 and can_run(card)
        if config.evaluation_episodes and not self._evaluates:
            logger.info("There is no environment to run, so training will not be scored as it goes.")
        # With a simulator, a policy that no model has taught needs no model to judge it.
        has_use = config.imagined_steps or (dataset.has_rewards and not can_run(card))
        self._modelling = (
            Modelling(self._agent, card, Logged(whole, held_out), run) if config.model_share and has_use else None
        )

    def checkpoint(self) -> Checkpoint:
        tensors = {**self._learner.state_dict(), "generator": self._generator.get_state()}
        return Checkpoint(
            self._step, self._seconds, tensors | dict(self._modelling.tensors() if self._modelling else {})
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_into(self._learner)
        self._generator.set_state(checkpoint.tensors["generator"])
        if self._modelling:
            self._modelling.restore(checkpoint)
        self._step, self._seconds = checkpoint.step, checkpoint.seconds

    def run(self, resume_command: str) -> None:
        """Train to the last step. Ctrl-C or SIGTERM saves a checkpoint and raises KeyboardInterrupt."""
        config, data = self._config, self._card.dataset
        earned = "" if data.lacks_rewards else f", mean return {digits.number(data.mean_return)}"
        logger.info(
            "Training %s on %s (%s transitions%s) in %s, on %s in %s",
            *(config.algo, data.name, f"{data.transitions:,}", earned),
            *(self._run.path, config.device, config.precision),
        )
        keep_freed_memory()
        choice = self._thread_choice()
        started = time.monotonic() - self._seconds
        redraw_seconds = 0.2 if sys.stderr.isatty() else 20  # a log file needs few lines
        bar = tqdm(None, "train", config.steps, initial=self._step, unit="step", miniters=1, mininterval=redraw_seconds)
        with _deferred_signals() as stop, bar, metrics_log(self._run) as log, ExitStack() as stack:
            modelling = self._modelling if self._modelling and self._step < self._modelling.last_step else None
            if modelling:
                stack.enter_context(modelling.fitting(stop))
            while self._step < config.steps:
                try:
                    metrics = self._next_update(choice, modelling)
                except Stopped:  # while it waited for the model, and before it changed anything
                    self._run.save(self.checkpoint())
                    raise self._interruption(resume_command) from None
                self._seconds = time.monotonic() - started
                bar.update()

                stopping, imagined = stop.is_set(), self._step in config.imagined_steps
                saves = stopping or self._is_due(max(1, config.checkpoint_every // (SLOWER if imagined else 1)))
                evaluates = self._evaluates and self._is_due(config.evaluate_every)
                logs = evaluates or self._is_due(config.log_every)
                if logs or saves:
                    self._stop_if_diverged(metrics)
                if logs:
                    scores = self._evaluate(bar) if evaluates else {}
                    log({"step": self._step, "seconds": self._seconds, **self._summarize(metrics), **scores})
                if saves:
                    self._run.save(self.checkpoint())
                if stopping and self._step < config.steps:
                    raise self._interruption(resume_command)

    def _interruption(self, resume_command: str) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Stopped and saved at step {self._step}. Go on with: {resume_command}")

    def _next_update(self, choice: ThreadChoice | None, modelling: Modelling | None) -> dict[str, Tensor]:
        if modelling:
            modelling.wait_for(self._step + 1)
        self._step += 1
        if modelling and self._step in modelling.imagined:
            with using_threads(1):
                metrics = modelling.imagine(self._step)
        else:
            metrics = self._logged_update(choice, is_alone=not (modelling and modelling.is_busy()))
        if modelling and self._step == modelling.last_step:
            self._stop_if_diverged(metrics)
            modelling.conclude()
        return metrics

    def _logged_update(self, choice: ThreadChoice | None, is_alone: bool) -> dict[str, Tensor]:
        if choice and (threads := choice.threads if is_alone else 1) != torch.get_num_threads():
            torch.set_num_threads(threads)
        started = time.perf_counter()
        metrics = self._update(self._learner.prepare(self._step))
        if choice and is_alone:
            choice.count_update(time.perf_counter() - started)
        return metrics

    def _thread_choice(self) -> ThreadChoice | None:
        """What picks each update's number of threads, or None to keep the configured number.

        The number may follow the machine's load only if it changes no result, or a seed would not repeat.
        """
        most = self._config.threads
        if most == 1 or self._config.device != "cpu":
            return None
        alone, together = self._state_after_trial_update(1), self._state_after_trial_update(most)
        if all(map(torch.equal, alone, together, strict=True)):
            return ThreadChoice(most)
        # Results differ, so the number stays fixed: at one, which never stalls, unless the user has asked for many.
        return ThreadChoice(most=1) if most <= MAX_AUTOMATIC_THREADS else None

    def _state_after_trial_update(self, threads: int) -> list[Tensor]:
        before = copy.deepcopy(self.checkpoint())
        with using_threads(threads):
            self._update(~Parts(0))
        after = [tensor.clone() for tensor in self.checkpoint().tensors.values()]
        self.restore(before)
        return after

    def _is_due(self, interval: int) -> bool:
        return self._step % interval == 0 or self._step == self._config.steps

    def _summarize(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        scale = float(self._agent.scales.reward_scale)
        to_reward_units = {"q_value": scale, "q_gap": scale, "q_variance": scale**2}
        return {name: float(values.mean()) * to_reward_units.get(name, 1) for name, values in metrics.items()}

    def _stop_if_diverged(self, metrics: dict[str, Tensor]) -> None:
        cause = divergence(metrics, self._agent, self._largest_reward)
        if cause is None:
            return
        self._run.mark_diverged(
            f"The run {self._run.path} diverged by step {self._step}: {cause}. "
            "Start a new one with lower learning rates or a lower discount."
        )
        self._run.check_not_diverged()

    def _evaluate(self, bar: tqdm) -> dict[str, float | None]:
        seeds = range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + self._config.evaluation_episodes)
        with using_threads(1):  # a few rows at a time are too little to share out
            agent = self._modelling.shown_agent() if self._modelling else self._agent
            mean = float(np.mean(agent.returns(self._card.environment, seeds)))
        score = normalized_score(mean, self._card.reference_returns)
        bar.set_postfix_str(
            f"return {digits.number(mean)}" + ("" if score is None else f", score {digits.number(score)}")
        )
        return {"mean_return": mean, "normalized_score": score}


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that neither lands in the middle of an update."""
    stop = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
