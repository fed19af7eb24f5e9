"""`export`: from a run folder to one ONNX file that has checked itself."""

import logging
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from uwcql.client.policy import Q_OUTPUTS
from uwcql.evaluator.evaluation import can_run, environment_for
from uwcql.protos.card import ACTOR_METADATA_KEY, format_version
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard, UncertaintySummary
from uwcql.support import defaults
from uwcql.support.atomic_files import check_suffix, staged
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.steps import DatasetSteps
from uwcql.trainer.detector.novelty import Novelty
from uwcql.trainer.detector.own_episodes import OwnEpisodes
from uwcql.trainer.detector.surprise import Surprise, watched_errors
from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.exporting.checking import check_actor, check_policy
from uwcql.trainer.exporting.parts import ActorPart, CriticPart, DetectorPart, trace_parts
from uwcql.trainer.exporting.policy_graph import calibrated, compose, compose_actor
from uwcql.trainer.exporting.writing import file_content, keep_aside
from uwcql.trainer.graphs.tracing import Part
from uwcql.trainer.hardware.cpu import using_threads
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.kept_data import KeptData
from uwcql.trainer.runs.last_export import export_name, keep_export
from uwcql.trainer.runs.stored_dynamics import dynamics_of, head_start

logger = logging.getLogger(__name__)

# A card's `calibrated_on` starts with this if the policy was calibrated in a simulator.
OWN_ROLLOUTS = "the policy's own rollouts"


def export(
    run: str | Path | None = None,
    out: str | Path | None = None,
    unfinished: bool = False,
    env: str | None = None,
    actor_only: bool = False,
) -> Path:
    """Write the policy of `run`, or of the newest run. `out` is replaced only once the new file passes its checks.

    `env` is the environment to calibrate in, if the run has none or its package must be imported.
    With `actor_only` the file gives actions and nothing else, for other runtimes. It cannot be served.
    Otherwise the run, if it is writable, keeps the dynamics model and a copy of the file.
    """
    out = check_suffix(Path(out or (defaults.ACTOR_FILE if actor_only else defaults.POLICY_FILE)), ".onnx")
    folder = RunFolder(Path(run)) if run else RunFolder.newest()
    config, card = folder.config(), folder.card()
    copy_name = export_name(folder)  # before the weights are read, since a run that is training may save newer ones
    checkpoint, data = folder.checkpoint(), folder.kept_data()
    folder.check_not_diverged()
    if checkpoint.step < config.steps and not unfinished:
        raise UwcqlError(
            f"{folder.path} is at step {checkpoint.step} of {config.steps}. "
            f"Finish it with `{folder.resume_command()}`, or export it as it is with --unfinished."
        )
    logger.info("Exporting %s at step %d", folder.path, checkpoint.step)
    if env:
        environment, references = environment_for(card, env)
        card.environment.CopyFrom(environment)
        card.reference_returns.CopyFrom(references)
    card.format_version = format_version(card)
    card.uwcql_version = version("uwcql")
    card.training.steps = checkpoint.step
    agent = folder.agent()
    # Torch's threads would stall on a busy machine, and the long parts have threads of their own.
    with using_threads(1), staged(out) as path:
        content = _actor_file(agent, card, data) if actor_only else _policy_file(folder, agent, card, data, path.parent)
        path.write_bytes(content)
        keep_aside(out, content)
    if not actor_only:
        keep_export(folder, copy_name, content)
    return out


def _actor_file(agent: Agent, card: ModelCard, data: KeptData) -> bytes:
    actor = ActorPart(agent)
    content = file_content(compose_actor(card, **trace_parts({"actor": actor}, card)), card, ACTOR_METADATA_KEY)
    check_actor(content, actor, data)
    return content


def _policy_file(run: RunFolder, agent: Agent, card: ModelCard, data: KeptData, scratch: Path) -> bytes:
    dynamics, healthy, calibrated_on = _dynamics_and_healthy_episodes(run, agent, card, data)
    novelty = Novelty(agent.scales, agent.feature_layer(), data.observations, data.actions, data.pasts)
    surprise = Surprise(dynamics, watched_errors(data.observations, data.actions, data.next_observations))
    parts: dict[str, Part] = {"actor": ActorPart(agent), "detector": DetectorPart(novelty, surprise)}
    if critic := CriticPart(agent) if agent.has_critics else None:
        parts["critic"] = critic
    card.absent_outputs[:] = () if critic else Q_OUTPUTS
    card.observation_deviations[:] = agent.scales.observation_scale.tolist()
    features = "a critic" if critic else "a network with random weights"
    card.uncertainty.CopyFrom(
        UncertaintySummary(
            novelty=f"Mahalanobis distance in the first hidden layer of {features}",
            dropout_samples=critic.dropout_samples if critic else 0,
            ensemble_size=agent.config.ensemble_size,
        )
    )
    uncalibrated = file_content(compose(card, **trace_parts(parts, card)), card)
    content = calibrated(uncalibrated, "the policy", DatasetSteps(healthy, card.history), calibrated_on, scratch)
    check_policy(content, parts.values(), data, card, agent.scales)
    return content


def _dynamics_and_healthy_episodes(
    run: RunFolder, agent: Agent, card: ModelCard, data: KeptData
) -> tuple[DynamicsModel, Dataset, str]:
    """The run's dynamics model, healthy episodes that it was not fitted on, and what the card calls those."""
    config = agent.config

    def fit(own_steps: Dataset | None) -> DynamicsModel:
        rows = data.dynamics_rows(own_steps, agent.scales)
        return dynamics_of(run, rows, config.dynamics_steps, config.seed, head_start(run, data))

    with ThreadPoolExecutor(1) as pool:
        if config.calibration_steps and can_run(card):
            own = OwnEpisodes(card, agent.chooser)
            fitting = pool.submit(fit, own.to_fit_on(config.calibration_steps))
            healthy = own.to_calibrate_on(config.calibration_steps)
            return fitting.result(), healthy, f"{OWN_ROLLOUTS} in {card.environment.id}"
        if config.calibration_steps and card.environment.id:
            logger.warning("%s cannot be made here. To calibrate in it, pass --env PACKAGE:ID.", card.environment.id)
        logger.info(
            "Calibrating on the dataset. The policy visits other states: run `uwcql calibrate` once it is deployed."
        )
        is_split = len(data.held_out.actions) < card.dataset.transitions
        unused_by = "training" if card.training.held_out_steps else "the detector, though not the policy,"
        parts = "stretches" if card.training.held_out_stretches else "episodes"
        source = f"{parts} of its dataset that {unused_by} left out" if is_split else "its whole dataset"
        return fit(None), data.held_out, source
