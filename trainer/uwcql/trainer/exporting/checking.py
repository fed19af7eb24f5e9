"""What an exported file must show, in a default onnxruntime session, before it is kept."""

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from uwcql.client.policy import Q_OUTPUTS
from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Floats
from uwcql.trainer.exporting.parts import ActorPart, Parts
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.runs.kept_data import KeptData

CHECKED_BATCH_SIZES = (1, 2, 7, 256)
# The largest difference from torch that passes, as a share of an output's size.
TOLERANCE = 1e-3
# Surprise magnifies small differences by design, rounding among them. No alarm turns on a tenth of a deviation.
SURPRISE_UNIT = 0.1 / TOLERANCE


def check_policy(content: bytes, parts: Parts, data: KeptData, layout: MemoryLayout) -> None:
    """Raise unless the file matches torch, with and without its optional inputs, and shows variance."""
    session, scales = _default_session(content), parts.actor.scales
    names = [output.name for output in session.get_outputs()]
    has_dropout = bool(parts.critic and parts.critic.dropout_samples)
    units = {
        "action": _action_unit(scales),
        "surprise": SURPRISE_UNIT,
        "q_value": float(scales.reward_scale),
        "q_variance": 0 if has_dropout else float(scales.reward_scale) ** 2,
    }
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(data.actions)
        before, actions, after = data.observations[rows], data.actions[rows], data.next_observations[rows]
        options = {"proposed_action": actions.numpy(), "memory": layout.join(before.numpy(), actions.numpy())}
        for given in ({}, options):
            served = dict(zip(names, session.run(names, {"observation": after.numpy(), **given}), strict=True))
            scored, remembered = (actions, size) if given else (torch.from_numpy(served["action"]), 0)
            for name, expected in _in_torch(parts, after, scored, before[:remembered], actions[:remembered]).items():
                _compare(name, served[name], expected, units.get(name, 1), size)
            next_memory = layout.join(after.numpy(), served["action"], served["evidence"] if given else 0)
            if not np.array_equal(served["next_memory"], next_memory):
                raise UwcqlError(f"Export failed its check: next_memory is wrong at batch size {size}.")
            if has_dropout and not (served["q_variance"] > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")


def _in_torch(parts: Parts, observations: Tensor, scored_actions: Tensor, *last_step: Tensor) -> dict[str, Tensor]:
    novelty, surprise = parts.detector(observations, scored_actions, *last_step)
    q_outputs = dict(zip(Q_OUTPUTS, parts.critic(observations, scored_actions), strict=True)) if parts.critic else {}
    return {"action": parts.actor(observations), **q_outputs, "novelty": novelty, "surprise": surprise}


def check_actor(content: bytes, actor: ActorPart, data: KeptData) -> None:
    """Raise unless the file matches torch."""
    session = _default_session(content)
    for size in CHECKED_BATCH_SIZES:
        observations = data.observations[torch.arange(size) % len(data.observations)]
        [actions] = session.run(None, {"observation": observations.numpy()})
        _compare("action", actions, actor(observations), _action_unit(actor.scales), size)


def _default_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it remarks on any input that has a default
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _action_unit(scales: Scales) -> float:
    return float((scales.action_high - scales.action_low).max())


def _compare(name: str, served: Floats, expected: Tensor, unit: float, batch_size: int) -> None:
    """Raise if they differ by more than `TOLERANCE` of the output's size, or of `unit` if that is larger."""
    wanted = expected.numpy()
    allowed = TOLERANCE * max(unit, np.abs(wanted).max(initial=0))
    if served.shape != wanted.shape or not np.abs(served - wanted).max(initial=0) <= allowed:
        raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {batch_size}.")
