"""The checks that an exported file must pass, in a default onnxruntime session, before it is kept."""

from collections.abc import Collection

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats
from uwcql.trainer.exporting.parts import ActorPart
from uwcql.trainer.graphs.tracing import Part
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.runs.kept_data import KeptData

CHECKED_BATCH_SIZES = (1, 2, 7, 256)
# The largest difference from torch that passes, as a share of an output's size.
TOLERANCE = 1e-3
# `surprise` may differ by a tenth of a deviation, since it magnifies rounding. No alarm depends on so little.
SURPRISE_UNIT = 0.1 / TOLERANCE


def check_policy(content: bytes, parts: Collection[Part], data: KeptData, card: ModelCard, scales: Scales) -> None:
    """Raise unless the file matches torch, with and without its optional inputs.

    Its `next_memory` must also be right, and a dropout variance above zero.
    """
    session, layout = _default_session(content), MemoryLayout(card)
    names = [output.name for output in session.get_outputs()]
    has_dropout = card.uncertainty.dropout_samples > 0
    units = {
        "action": _action_unit(scales),
        "surprise": SURPRISE_UNIT,
        "q_value": float(scales.reward_scale),
        "q_variance": 0 if has_dropout else float(scales.reward_scale) ** 2,
    }
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(data.actions)
        before, actions, after = data.observations[rows], data.actions[rows], data.next_observations[rows]
        memory = layout.join(before.numpy(), actions.numpy(), pasts=data.pasts[rows].numpy())
        options = {"proposed_action": actions.numpy(), "memory": memory}
        for given in ({}, options):
            served = dict(zip(names, session.run(names, {"observation": after.numpy(), **given}), strict=True))
            remembered = size if given else 0
            pasts = memory[:, layout.next_past_places()] * bool(given)
            inputs = {
                "observation": after,
                "scored_action": actions if given else torch.from_numpy(served["action"]),
                "last_observation": before[:remembered],
                "last_action": actions[:remembered],
                "past": torch.from_numpy(pasts),
                "last_past": data.pasts[rows[:remembered]],
            }
            for part in parts:
                for name, expected in part.run(inputs).items():
                    _compare(name, served[name], expected, units.get(name, 1), size)
            next_memory = layout.join(after.numpy(), served["action"], served["evidence"], pasts)
            if not np.array_equal(served["next_memory"], next_memory):
                raise UwcqlError(f"Export failed its check: next_memory is wrong at batch size {size}.")
            if has_dropout and not (served["q_variance"] > 0).all():
                raise UwcqlError(f"Export failed its check: q_variance is zero at batch size {size}.")


def check_actor(content: bytes, actor: ActorPart, data: KeptData) -> None:
    """Raise unless the file matches torch."""
    session = _default_session(content)
    for size in CHECKED_BATCH_SIZES:
        rows = torch.arange(size) % len(data.observations)
        observations, pasts = data.observations[rows], data.pasts[rows]
        memory = {"memory": pasts.numpy()} if pasts.numel() else {}
        [actions] = session.run(["action"], {"observation": observations.numpy(), **memory})
        _compare("action", actions, actor(observations, pasts), _action_unit(actor.agent.scales), size)


def _default_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it remarks on any input that has a default
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _action_unit(scales: Scales) -> float:
    return float((scales.action_high - scales.action_low).max())


def _compare(name: str, served: Floats, expected: Tensor, unit: float, batch_size: int) -> None:
    """Raise if `served` is off by more than `TOLERANCE` of the size of `expected`, or of `unit` if that is larger."""
    wanted = expected.numpy()
    allowed = TOLERANCE * max(unit, np.abs(wanted).max(initial=0))
    if served.shape != wanted.shape or not np.abs(served - wanted).max(initial=0) <= allowed:
        raise UwcqlError(f"Export failed its check: {name} differs from torch at batch size {batch_size}.")
