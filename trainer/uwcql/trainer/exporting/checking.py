"""What an exported file must show, in a default onnxruntime session, before it is kept."""

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Floats
from uwcql.trainer.exporting.parts import INPUTS, ActorAlone, ServedPolicy
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.runs.kept_data import KeptData

CHECKED_BATCH_SIZES = (1, 2, 7, 256)
# The largest difference from torch that passes, as a share of an output's size.
TOLERANCE = 1e-3
# Surprise magnifies small differences by design, rounding among them. No alarm turns on a tenth of a deviation.
SURPRISE_UNIT = 0.1 / TOLERANCE


def check_policy(content: bytes, policy: ServedPolicy, sample: KeptData, channels: int) -> None:
    """Raise unless the file matches torch, with and without its options, and shows variance."""
    session, names, scales = _default_session(content), policy.output_names[:-1], policy.scales
    units = {
        "action": _action_unit(scales),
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
            for name, expected in zip(names, policy(*inputs), strict=False):
                _compare(name, served[name], expected, units.get(name, 1), size)
            if policy.dropout_samples and not (served["q_variance"] > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")


def check_actor(content: bytes, actor: ActorAlone, sample: KeptData) -> None:
    """Raise unless the file matches torch."""
    session = _default_session(content)
    for size in CHECKED_BATCH_SIZES:
        observations = sample.observations[torch.arange(size) % len(sample.observations)]
        [actions] = session.run(None, {"observation": observations.numpy()})
        _compare("action", actions, actor(observations), _action_unit(actor.scales), size)


def _default_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it remarks on any input that has a default
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _action_unit(scales: Scales) -> float:
    return float((scales.action_high - scales.action_low).max())


def _compare(name: str, served: Floats, expected: Tensor, unit: float, batch_size: int) -> None:
    """`unit` stands in for the output's size when that is near 0, as an ensemble's variance may be."""
    wanted = expected.numpy()
    allowed = TOLERANCE * max(unit, np.abs(wanted).max(initial=0))
    if served.shape != wanted.shape or not np.abs(served - wanted).max(initial=0) <= allowed:
        raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {batch_size}.")
