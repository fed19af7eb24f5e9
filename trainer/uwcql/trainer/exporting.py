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
    policy = ServedPolicy(learner.agent, sample["observations"], sample["actions"]).eval()

    card.format_version = POLICY_FORMAT_VERSION
    card.uwcql_version = version("uwcql")
    card.training.steps = checkpoint.step
    card.absent_outputs[:] = policy.absent_outputs
    features = "a critic" if learner.agent.algorithm.critic_loss else "a network with random weights"
    card.uncertainty.CopyFrom(
        UncertaintySummary(
            novelty=f"Mahalanobis distance in the first hidden layer of {features}",
            calibrated_on="the policy's own actions at observations of its dataset",
            calibration_rows=policy.calibration_rows,
            dropout_samples=policy.dropout_samples,
            ensemble_size=config.ensemble_size,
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
            output_names=policy.output_names,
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
    names, scales = policy.output_names, policy.scales
    # What an output is compared with when it is near 0, as an ensemble's variance may be.
    units = {
        "action": float((scales.action_high - scales.action_low).max()),
        "q_value": float(scales.reward_scale),
        "q_variance": 0 if policy.dropout_samples else float(scales.reward_scale) ** 2,
    }
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(observations)
        for proposals in (actions[:0], actions[rows]):
            inputs = {"observation": observations[rows].numpy()}
            if len(proposals):
                inputs["proposed_action"] = proposals.numpy()
            served = dict(zip(names, session.run(names, inputs), strict=True))
            expected = dict(zip(names, policy(observations[rows], proposals), strict=True))
            # The calibration can be steep enough to magnify rounding, so it is given the file's own novelty.
            expected["uncertainty"] = policy.calibration(torch.from_numpy(served["novelty"]))
            for name in names:
                got, wanted = served[name], expected[name].numpy()
                allowed = TOLERANCE * max(units.get(name, 1), np.abs(wanted).max())
                if got.shape != wanted.shape or not np.abs(got - wanted).max() <= allowed:
                    raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {size}.")
            if policy.dropout_samples and not (served["q_variance"] > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")
