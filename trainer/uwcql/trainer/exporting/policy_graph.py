"""Composing a policy file's graph. docs/architecture.md lists its parts, and docs/formats.md its tensors."""

from pathlib import Path

import numpy as np
import onnx

from uwcql.client.policy import OUTPUTS
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.trainer.data.steps import Steps
from uwcql.trainer.detector.calibration import fit_calibration
from uwcql.trainer.exporting.writing import file_content
from uwcql.trainer.graphs.composing import attach, keep_outputs, share_equal_constants
from uwcql.trainer.graphs.text import graph_from_text

FILE_OUTPUTS = (*OUTPUTS, "surprise", "episode_uncertainty", "level", "evidence", "next_memory")

_CHOOSE = """
    candidates = Concat <axis = 0> (proposed_action, action)
    rows = Shape <end = 1> (action)
    scored_action = Slice(candidates, first_row, rows)
"""
# At an episode's first step there is no memory, so `evidence` has no rows, and is padded with zeros.
_REMEMBER = """
    rows = Shape <end = 1> (action)
    remembered_rows = Shape <end = 1> (evidence)
    new_rows = Sub(rows, remembered_rows)
    pads = Concat <axis = 0> (no_pads, new_rows, no_pad)
    all_evidence = Pad(evidence, pads)
    next_memory = Concat <axis = 1> ({parts})
"""


def compose(
    card: ModelCard, actor: onnx.GraphProto, detector: onnx.GraphProto, critic: onnx.GraphProto | None = None
) -> onnx.GraphProto:
    """A policy's graph up to `novelty` and `surprise`. `calibrated` adds the rest."""
    layout, whole = MemoryLayout(card), onnx.GraphProto(name="policy")
    parts = {"actor": actor, "choose": _choose(card), "recall": _recall(layout), "critic": critic, "detector": detector}
    for name, part in parts.items():
        if part is not None:
            attach(whole, name, part)
    share_equal_constants(whole)
    keep_outputs(whole, FILE_OUTPUTS)
    # An initializer with an input's name is that input's default.
    for name, width in (("proposed_action", card.action_size), ("memory", layout.size)):
        whole.initializer.append(onnx.numpy_helper.from_array(np.zeros((0, width), "f4"), name))
    return whole


def calibrated(content: bytes, source: object, steps: Steps, description: str, scratch: Path) -> bytes:
    """The policy file `content`, calibrated on healthy `steps`, in place of any calibration that it has.

    Errors call the file `source`, and its card calls the steps `description`. Temporary files go in `scratch`.
    """
    running = PolicyGraph(content, source)
    card, fitted = running.card, fit_calibration(running, steps, scratch)
    graph = onnx.load_from_string(content).graph
    attach(graph, "monitor", fitted.monitor)
    attach(graph, "remember", _remember(MemoryLayout(card)))
    keep_outputs(graph, FILE_OUTPUTS)
    card.calibration.CopyFrom(fitted.calibration)
    card.uncertainty.calibrated_on, card.uncertainty.calibration_rows = description, fitted.steps
    return file_content(graph, card)


def _choose(card: ModelCard) -> onnx.GraphProto:
    """The action to score: the proposed one, or the policy's own if `proposed_action` has no rows."""
    size = card.action_size
    inputs = f"float[proposals, {size}] proposed_action, float[batch, {size}] action"
    return graph_from_text(inputs, f"float[batch, {size}] scored_action", _CHOOSE, {"first_row": [0]})


def _recall(layout: MemoryLayout) -> onnx.GraphProto:
    """Splits `memory` into its parts."""
    widths = layout.widths(observation="last_observation", action="last_action", evidence="previous_evidence")
    return graph_from_text(
        f"float[remembered, {layout.size}] memory",
        ", ".join(f"float[remembered, {width}] {name}" for name, width in widths.items()),
        f"{', '.join(widths)} = Split <axis = 1> (memory, widths)",
        {"widths": list(widths.values())},
    )


def _remember(layout: MemoryLayout) -> onnx.GraphProto:
    """Joins this step's observation, action and evidence into `next_memory`."""
    parts = layout.widths(observation="observation", action="action", evidence="all_evidence")
    return graph_from_text(
        "float[batch, ?] observation, float[batch, ?] action, float[remembered, ?] evidence",
        f"float[batch, {layout.size}] next_memory",
        _REMEMBER.format(parts=", ".join(parts)),
        {"no_pads": [0, 0], "no_pad": [0]},
    )
