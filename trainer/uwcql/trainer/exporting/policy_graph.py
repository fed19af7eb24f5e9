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
_PASTS = """
    last_past = Sub(stored_past, one_step)
    remembered_past = Gather <axis = 1> (memory, places)
    rows = Shape <end = 1> (observation)
    remembered_rows = Shape <end = 1> (memory)
    new_rows = Sub(rows, remembered_rows)
    pads = Concat <axis = 0> (no_pads, new_rows, no_pad)
    past = Pad(remembered_past, pads)
    past_to_store = Add(past, one_step)
"""
_SHIFT = """
    past_to_store = Add(memory, one_step)
    joined = Concat <axis = 1> (observation, action, past_to_store)
    next_memory = Gather <axis = 1> (joined, places)
"""


def compose(
    card: ModelCard, actor: onnx.GraphProto, detector: onnx.GraphProto, critic: onnx.GraphProto | None = None
) -> onnx.GraphProto:
    """A policy's graph up to `novelty` and `surprise`. `calibrated` adds the rest."""
    layout, whole = MemoryLayout(card), onnx.GraphProto(name="policy")
    whole.input.extend(tensor for tensor in actor.input if tensor.name == "observation")  # so that it comes first
    if card.history:
        parts = {"recall": _recall(layout), "pasts": _pasts(layout), "actor": actor, "choose": _choose(card)}
    else:
        parts = {"actor": actor, "choose": _choose(card), "recall": _recall(layout)}
    for name, part in {**parts, "critic": critic, "detector": detector}.items():
        if part is not None:
            attach(whole, name, part)
    share_equal_constants(whole)
    keep_outputs(whole, FILE_OUTPUTS)
    # An initializer with an input's name is that input's default.
    for name, width in (("proposed_action", card.action_size), ("memory", layout.size)):
        whole.initializer.append(onnx.numpy_helper.from_array(np.zeros((0, width), "f4"), name))
    return whole


def compose_actor(card: ModelCard, actor: onnx.GraphProto) -> onnx.GraphProto:
    """The graph of an actor alone. With a history, its `memory` is just the past, and is always given."""
    if not card.history:
        return actor
    layout, whole = MemoryLayout(card), onnx.GraphProto(name="actor")
    past, step = f"float[batch, {layout.past_size}]", f"float[batch, {card.observation_size}] observation"
    attach(whole, "recall", graph_from_text(f"{step}, {past} memory", f"{past} past", "past = Identity(memory)", {}))
    attach(whole, "actor", actor)
    constants: dict[str, np.ndarray] = {
        "one_step": layout.one_step(),
        "places": layout.next_past_places(has_evidence=False),
    }
    inputs = f"{step}, float[batch, ?] action, {past} memory"
    attach(whole, "remember", graph_from_text(inputs, f"{past} next_memory", _SHIFT, constants))
    keep_outputs(whole, FILE_OUTPUTS)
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
    widths = layout.widths(
        observation="last_observation", action="last_action", evidence="previous_evidence", past="stored_past"
    )
    return graph_from_text(
        f"float[remembered, {layout.size}] memory",
        ", ".join(f"float[remembered, {width}] {name}" for name, width in widths.items()),
        f"{', '.join(widths)} = Split <axis = 1> (memory, widths)",
        {"widths": list(widths.values())},
    )


def _pasts(layout: MemoryLayout) -> onnx.GraphProto:
    """The pasts of this observation and of the last. Without a memory, this one's is blank."""
    size = layout.past_size
    return graph_from_text(
        "float[batch, ?] observation, float[remembered, ?] memory, float[remembered, ?] stored_past",
        f"float[batch, {size}] past, float[remembered, {size}] last_past, float[batch, {size}] past_to_store",
        _PASTS,
        {"one_step": layout.one_step(), "places": layout.next_past_places(), "no_pads": [0, 0], "no_pad": [0]},
    )


def _remember(layout: MemoryLayout) -> onnx.GraphProto:
    """Joins this step's observation, action, evidence and any past into `next_memory`."""
    parts = layout.widths(observation="observation", action="action", evidence="all_evidence", past="past_to_store")
    return graph_from_text(
        "float[batch, ?] observation, float[batch, ?] action, float[remembered, ?] evidence"
        + ", float[batch, ?] past_to_store" * bool(layout.history),
        f"float[batch, {layout.size}] next_memory",
        _REMEMBER.format(parts=", ".join(parts)),
        {"no_pads": [0, 0], "no_pad": [0]},
    )
