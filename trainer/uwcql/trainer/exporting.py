"""`export`: from a run folder to one ONNX file that has checked itself."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from uwcql.evaluator.evaluation import can_run, environment_for
from uwcql.protos import defaults
from uwcql.protos.card import METADATA_KEY, POLICY_FORMAT_VERSION, card_to_json, evidence_size
from uwcql.protos.errors import UwcqlError
from uwcql.protos.files import check_suffix, staged
from uwcql.protos.policy_pb2 import ModelCard, UncertaintySummary
from uwcql.trainer.agent import Agent
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.detector.calibration import calibrate_model
from uwcql.trainer.detector.healthy import OwnEpisodes
from uwcql.trainer.detector.monitor import OPSET
from uwcql.trainer.detector.surprise import Surprise
from uwcql.trainer.hardware import using_threads
from uwcql.trainer.run_folder import RunFolder
from uwcql.trainer.sample import Sample
from uwcql.trainer.served_policy import INPUTS, ServedPolicy

logger = logging.getLogger(__name__)

CHECKED_BATCH_SIZES = (1, 2, 7, 256)
# The largest difference from torch that passes, as a share of an output's size.
TOLERANCE = 1e-3
# Surprise magnifies small differences by design, rounding among them. No alarm turns on a tenth of a deviation.
SURPRISE_UNIT = 0.1 / TOLERANCE


def export(
    run: str | Path | None = None,
    out: str | Path = defaults.POLICY_FILE,
    unfinished: bool = False,
    env: str | None = None,
) -> Path:
    """Write the policy of `run`, or of the newest run. `out` is replaced only once the new file passes its checks.

    `env` is the environment to calibrate in, if the run has none or its package must be imported.
    """
    out = check_suffix(Path(out), ".onnx")
    folder = RunFolder(Path(run)) if run else RunFolder.newest()
    config, card, checkpoint, sample = folder.config(), folder.card(), folder.checkpoint(), folder.sample()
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
    agent = folder.agent()
    surprise, healthy, calibrated_on = _fit_surprise(agent, card, sample)
    policy = ServedPolicy(agent, sample, surprise).eval()

    card.format_version = POLICY_FORMAT_VERSION
    card.uwcql_version = version("uwcql")
    card.training.steps = checkpoint.step
    card.absent_outputs[:] = policy.absent_outputs
    card.observation_deviations[:] = agent.scales.observation_scale.tolist()
    features = "a critic" if agent.algorithm.critic_loss else "a network with random weights"
    card.uncertainty.CopyFrom(
        UncertaintySummary(
            novelty=f"Mahalanobis distance in the first hidden layer of {features}",
            dropout_samples=policy.dropout_samples,
            ensemble_size=config.ensemble_size,
        )
    )
    model = _to_onnx(policy, card)
    calibrate_model(model, healthy, calibrated_on)
    with staged(out) as path:
        path.write_bytes(model.SerializeToString())
        check_export(path, policy, sample, evidence_size(card))
    return out


def _fit_surprise(agent: Agent, card: ModelCard, sample: Sample) -> tuple[Surprise, Dataset, str]:
    """Also gives healthy episodes that it was not fitted on, and what the card calls them."""
    config = agent.config

    def fit(own_steps: Dataset | None) -> Surprise:
        return Surprise(*sample.dynamics_rows(own_steps), config.dynamics_steps, config.seed)

    with using_threads(1), ThreadPoolExecutor(1) as pool:
        if config.calibration_steps and can_run(card):
            own = OwnEpisodes(card, agent.choose)
            fitting = pool.submit(fit, own.to_fit_on(config.calibration_steps))
            healthy = own.to_calibrate_on(config.calibration_steps)
            return fitting.result(), healthy, f"the policy's own rollouts in {card.environment.id}"
        if config.calibration_steps and card.environment.id:
            logger.warning("%s cannot be made here. To calibrate in it, pass --env PACKAGE:ID.", card.environment.id)
        logger.info(
            "Calibrating on the dataset. The policy visits other states: run `uwcql calibrate` once it is deployed."
        )
        is_split = len(sample.held_out.actions) < card.dataset.transitions
        unused_by = "training" if card.training.held_out_steps else "the detector, though not the policy,"
        source = f"episodes of its dataset that {unused_by} left out" if is_split else "its whole dataset"
        return fit(None), sample.held_out, source


def _to_onnx(policy: ServedPolicy, card: ModelCard) -> onnx.ModelProto:
    sizes = card.observation_size, card.action_size
    widths = dict(zip(INPUTS, (*sizes, sum(sizes) + evidence_size(card)), strict=True))
    examples = tuple(torch.zeros(rows, width) for rows, width in zip((4, 2, 3), widths.values(), strict=True))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            policy,
            examples,
            input_names=INPUTS,
            output_names=policy.output_names,
            dynamic_shapes=({0: "batch"}, {0: "proposals"}, {0: "remembered"}),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    _flatten_weights(graph)
    # An initializer with an input's name is that input's default.
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.zeros((0, widths[name]), "f4"), name) for name in INPUTS[1:]
    )
    # The exporter's notes hold stack traces, with the paths of this machine.
    parts: list[Any] = [graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for part in parts:
        del part.metadata_props[:]
    onnx.helper.set_model_props(model, {METADATA_KEY: card_to_json(card)})
    return model


def _flatten_weights(graph: onnx.GraphProto) -> None:
    """Drop the axis of members from weights that have one member: only then does onnxruntime prepare them ahead."""
    weights = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) == 3 and tensor.dims[0] == 1:
            del tensor.dims[0]
    del graph.value_info[:]


def check_export(path: Path, policy: ServedPolicy, sample: Sample, channels: int) -> None:
    """Raise unless a default onnxruntime session matches torch, with and without its options, and shows variance."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it remarks on any input that has a default
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names, scales = policy.output_names[:-1], policy.scales
    # What an output is compared with when it is near 0, as an ensemble's variance may be.
    units = {
        "action": float((scales.action_high - scales.action_low).max()),
        "surprise": SURPRISE_UNIT,
        "q_value": float(scales.reward_scale),
        "q_variance": 0 if policy.dropout_samples else float(scales.reward_scale) ** 2,
    }
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(sample.actions)
        actions = sample.actions[rows]
        given = (
            sample.next_observations[rows],
            actions,
            torch.cat([sample.observations[rows], actions, torch.zeros(size, channels)], dim=1),
        )
        for inputs in ((given[0], *(option[:0] for option in given[1:])), given):
            feed = {name: values.numpy() for name, values in zip(INPUTS, inputs, strict=True) if len(values)}
            served = dict(zip(names, session.run(names, feed), strict=True))
            expected = {name: values.numpy() for name, values in zip(names, policy(*inputs), strict=False)}
            for name in names:
                got, wanted = served[name], expected[name]
                allowed = TOLERANCE * max(units.get(name, 1), np.abs(wanted).max(initial=0))
                if got.shape != wanted.shape or not np.abs(got - wanted).max(initial=0) <= allowed:
                    raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {size}.")
            if policy.dropout_samples and not (served["q_variance"] > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")
