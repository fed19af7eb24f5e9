"""`train`: settles a run's settings and data, creates or reopens its folder, and runs the loop."""

import glob
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from uwcql.evaluator.environments import make_environment
from uwcql.evaluator.evaluation import can_run
from uwcql.protos.card import format_version
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard, TrainingSummary
from uwcql.trainer.algorithms.recipes import ALGORITHMS, parse_config, validated
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.holding_out import held_out_rows, held_out_steps, stretches_needed
from uwcql.trainer.data.loading import IN_MEMORY, Source, describe, load, load_dataset
from uwcql.trainer.data.policy_data import policy_reading
from uwcql.trainer.data.sources import listed
from uwcql.trainer.dynamics.history_choice import history_for
from uwcql.trainer.hardware.cpu import using_threads
from uwcql.trainer.hardware.gpus import choose_device
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.kept_data import KeptData
from uwcql.trainer.settings.automatic import AUTOMATIC, resolve_hardware
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.settings.giving import Config, given_settings
from uwcql.trainer.settings.stating import card_limits
from uwcql.trainer.training.limit_checks import check_limits_can_be_kept, note_logged_breaches
from uwcql.trainer.training.loop import TrainingLoop

logger = logging.getLogger(__name__)


def train(
    dataset: Source | None = None,
    *,
    out: str | Path | None = None,
    config: Config | Sequence[Config] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Path:
    """Train a policy and return its run folder. `settings` are fields of `TrainConfig`, and override `config`'s.

    `dataset` is anything that `load_dataset` reads, arrays and lists of several datasets among them.
    `config` is a TOML file, a mapping, a policy file to train like, or a list of these in which later ones win.
    With `resume`, go on from the last checkpoint of `out` or of the newest run.
    If `out` has no run yet, `dataset` starts one.
    """
    sources = [] if dataset is None else listed(dataset)
    paths = [source for source in sources if isinstance(source, str | Path)]
    arrays = dataset if len(paths) < len(sources) else None
    if resume and len(sources) == len(paths) == 1 and not out and RunFolder(Path(paths[0])).exists():
        out = paths.pop()
    given = given_settings(config, settings | {"dataset": paths or None}, dataset)
    if arrays is not None:
        given["dataset"] = IN_MEMORY
    run = RunFolder(Path(out)) if out else RunFolder.newest() if resume else None
    if run and resume and run.exists():
        _resume(run, given, arrays, settings.get("env"))
        return run.path
    if resume and "dataset" not in given:
        raise UwcqlError(f"There is no run to resume in {out}. Check --out, or name a dataset to start one there.")
    return start_run(run, given, arrays, settings.get("env")).path


def start_run(
    run: RunFolder | None,
    given: dict[str, Any],
    arrays: Source | None = None,
    typed_env: str | None = None,
    check_card: Callable[[ModelCard], None] = lambda _: None,
) -> RunFolder:
    """Train a new run to its end. `check_card` may refuse the data by raising, before anything is written."""
    config = parse_config(given)
    choose_device(config.device)  # a missing GPU is refused before a long read
    if run:
        run.check_free()
    dataset = load_dataset(_source(config, arrays), config.env, config.columns, config.reward, config.continuous)
    card = describe(dataset, config.env, config.references)
    check_card(card)
    if not dataset.has_rewards and ALGORITHMS[config.recipe].critic_loss:
        raise UwcqlError(
            f"{dataset.name} has no reward, and {config.recipe} needs one. Give a formula with --reward, name its "
            "column with --column reward=NAME, or only copy the logged actions with --algo bc."
        )
    card.reward_formula, card.continuous = config.reward or "", config.continuous
    card.columns.update({role: "\n".join(names) for role, names in (config.columns or {}).items()})
    if "next_obs" in card.columns:  # by name, so that they stay paired with the observations in any table
        card.columns["next_obs"] = "\n".join(map(glob.escape, dataset.next_observation_names))
    card.training.CopyFrom(TrainingSummary(algorithm=config.algo, preset=config.preset, seed=config.seed))
    card.training.history_was_given = config.history != "auto"
    card.limits.extend(card_limits(card, config.limits or (), config.max_moves or {}))
    check_limits_can_be_kept(card, config)
    note_logged_breaches(card, dataset)
    card.history = history_for(dataset, card.observation_names, config.history)
    if config.max_moves and not card.history:
        logger.info("To limit its moves, the policy sees the last step, and will answer only in episodes.")
        card.history = 1
    config = resolve_hardware(config.model_copy(update={"history": card.history}))
    card.format_version = format_version(card)
    card.uwcql_version = version("uwcql")
    card.training.held_out_stretches = stretches_needed(dataset, held_out_steps(dataset))
    held_out = held_out_rows(dataset, card.training)
    # With a simulator, the policy's own rollouts calibrate it, and it may learn from all the data.
    if not (config.calibration_steps and can_run(card)):
        card.training.held_out_steps = int(held_out.sum())
    run = run or RunFolder.named_after(dataset.name)
    with using_threads(config.threads), run.locked():
        run.check_free()  # again, now that no other process can take it
        loop = TrainingLoop(config, card, dataset, held_out, run)
        run.create(config, card, KeptData.of(dataset, held_out, card), loop.checkpoint())
        del dataset  # the loop has its own, normalised copy
        loop.run(run.resume_command(typed_env))
    return run


def _resume(run: RunFolder, given: dict[str, Any], arrays: Source | None, typed_env: str | None) -> None:
    config, card = run.config(), run.card()
    run.check_not_diverged()
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UwcqlError(f"{run.path} was started on a GPU, and needs one to resume.")
    if config.env:
        make_environment(card.environment).close()  # fails if the package that registers it was not named again
    config = resolve_hardware(config)
    asked = validated(config.model_dump() | given)
    if name := next(iter(changed_settings(config, asked)), None):
        raise UwcqlError(
            f"{run.path} was started with {name} = {getattr(config, name)!r}, and a resumed run keeps its "
            f"settings. Leave out {name}, or start a new run."
        )
    with using_threads(config.threads), run.locked():
        checkpoint = run.checkpoint()
        paths = [asked.dataset] if isinstance(asked.dataset, str) else asked.dataset
        if gone := [path for path in paths if Path(path).is_absolute() and not Path(path).exists()]:
            raise UwcqlError(f"The run's data is no longer at {gone[0]}. Name its new place as the dataset.")
        if (dataset := _as_started_on(_source(asked, arrays), asked, card)) is None:
            raise UwcqlError(
                f"{' with '.join(paths)} is not the data that {run.path} was started on. Name that, or start a new run."
            )
        if checkpoint.step >= config.steps:
            logger.info("%s has already finished its %d steps.", run.path, config.steps)
            return
        loop = TrainingLoop(config, card, dataset, held_out_rows(dataset, card.training), run)
        del dataset
        loop.restore(checkpoint)
        run.rewind_log()
        logger.info("Resuming from step %d", checkpoint.step)
        loop.run(run.resume_command(typed_env))


def changed_settings(stored: TrainConfig, asked: TrainConfig) -> list[str]:
    """The names of the settings in which `asked` differs from those of a run.

    The dataset's path does not count, since its checksum is compared. Nor does a setting that `asked` leaves automatic.
    """
    return [
        name
        for name, value in asked
        if name != "dataset" and value != getattr(stored, name) and (name, value) not in AUTOMATIC.items()
    ]


def _source(config: TrainConfig, arrays: Source | None) -> Source:
    if arrays is None and config.dataset == IN_MEMORY:
        raise UwcqlError("This run's data was given as arrays. Pass them to `train` again.")
    return config.dataset if arrays is None else arrays


def _as_started_on(source: Source, config: TrainConfig, card: ModelCard) -> Dataset | None:
    """`source`, read as it was when the run started, or None if it is other data.

    A run's bounds, scales and held-out episodes fit only the very rows and columns that it began with.
    """
    reading = replace(policy_reading(source, card), env_id=config.env)
    with suppress(UwcqlError):  # an error recurs below, unless the repairs alone caused it
        if (dataset := load(source, reading)).summary().checksum == card.dataset.checksum:
            return dataset
        del dataset
    dataset = load(source, replace(reading, repairs=False))
    if dataset.summary().checksum != card.dataset.checksum:
        return None
    logger.warning("This run began with those rows in, and must keep them. A new run would learn a better policy.")
    return dataset
