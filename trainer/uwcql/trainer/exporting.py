"""`export`: from a run folder to one ONNX file that has checked itself."""

import logging
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from uwcql.client import Step
from uwcql.protos import defaults
from uwcql.protos.card import METADATA_KEY, POLICY_FORMAT_VERSION, card_to_json
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard, UncertaintySummary
from uwcql.trainer.files import staged
from uwcql.trainer.learner import Learner
from uwcql.trainer.run_folder import RunFolder
from uwcql.trainer.served_policy import ServedPolicy

logger = logging.getLogger(__name__)

OPSET = 20
CHECKED_BATCH_SIZES = (1, 2, 7, 256)
# The largest difference from torch that passes, as a share of an output's size.
TOLERANCE = 1e-3


def export(run: str | Path | None = None, out: str | Path = defaults.POLICY_FILE, unfinished: bool = False) -> Path:
    """Write the policy of `run`, or of the newest run. `out` is replaced only once the new file passes its checks."""
    out = Path(out)
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UwcqlError(f"Cannot write {out}: --out must be a file whose name ends in .onnx.")
    folder = RunFolder(Path(run)) if run else RunFolder.newest()
    config, card, checkpoint, sample = folder.config(), folder.card(), folder.checkpoint(), folder.sample()
    folder.check_not_diverged()
    if checkpoint.step < config.steps and not unfinished:
        raise UwcqlError(
            f"{folder.path} is at step {checkpoint.step} of {config.steps}. "
            f"Finish it with `{folder.resume_command()}`, or export it as it is with --unfinished."
        )
    logger.info("Exporting %s at step %d", folder.path, checkpoint.step)
    learner = Learner(config, card).requires_grad_(False)
    learner.restore(checkpoint.tensors)
    policy = ServedPolicy(learner, sample["observations"], sample["actions"]).eval()

    card.format_version = POLICY_FORMAT_VERSION
    card.uwcql_version = version("uwcql")
    card.training.steps = checkpoint.step
    card.uncertainty.CopyFrom(
        UncertaintySummary(
            novelty="Mahalanobis distance in the critic's first hidden layer",
            calibrated_on="the policy's own actions at observations of its dataset",
            calibration_rows=policy.calibration_rows,
            dropout_samples=config.dropout_samples,
        )
    )
    with staged(out) as path:
        path.write_bytes(_to_onnx(policy, card).SerializeToString())
        check_export(path, policy, sample["observations"], sample["actions"])
    return out


def _to_onnx(policy: ServedPolicy, card: ModelCard) -> onnx.ModelProto:
    examples = torch.zeros(3, card.observation_size), torch.zeros(2, card.action_size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            policy,
            examples,
            input_names=["observation", "proposed_action"],
            output_names=Step._fields,
            dynamic_shapes=({0: "batch"}, {0: "proposals"}),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # An initializer with an input's name is that input's default.
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((0, card.action_size), "f4"), "proposed_action"))
    # The exporter's notes hold stack traces, with the paths of this machine.
    parts: list[Any] = [graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for part in parts:
        del part.metadata_props[:]
    onnx.helper.set_model_props(model, {METADATA_KEY: card_to_json(card)})
    return model


def check_export(path: Path, policy: ServedPolicy, observations: Tensor, actions: Tensor) -> None:
    """Raise unless a default onnxruntime session matches torch, with and without proposals, and shows variance."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it remarks on any input that has a default
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(observations)
        for proposals in (actions[:0], actions[rows]):
            inputs = {"observation": observations[rows].numpy()}
            if len(proposals):
                inputs["proposed_action"] = proposals.numpy()
            served = Step(*session.run(Step._fields, inputs))
            expected = [tensor.numpy() for tensor in policy(observations[rows], proposals)]
            # The calibration can be steep enough to magnify rounding, so it is given the file's own novelty.
            expected[-1] = policy.calibration(torch.from_numpy(served.novelty)).numpy()
            scales = policy.scales
            units = (float((scales.action_high - scales.action_low).max()), float(scales.reward_scale), 0, 1, 1)
            for name, got, wanted, unit in zip(Step._fields, served, expected, units, strict=True):
                allowed = TOLERANCE * max(unit, np.abs(wanted).max())
                if got.shape != wanted.shape or not np.abs(got - wanted).max() <= allowed:
                    raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {size}.")
            if not (served.q_variance > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")
