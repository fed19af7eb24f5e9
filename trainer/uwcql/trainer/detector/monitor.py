"""The end of a policy file's graph, which calibration writes: from surprise and novelty to evidence and uncertainty.

It is built here, and not traced from torch, so that `calibrate` can replace it in a file whose run is long gone.
"""

import numpy as np
import onnx
from numpy.typing import ArrayLike

from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Doubles, Floats
from uwcql.trainer.graphs.text import graph_from_text

# The weight of the newest step in a running average.
RATE = 0.02
# Impacts give a healthy robot huge errors for a step or two, so each step's evidence levels off at about these.
SIZE_CAP, DIRECTION_CAP, NOVELTY_CAP = 8, 5, 16
# The quantiles at which the calibration is exact. They crowd towards 1, where it matters.
_SHARES = [share / 20 for share in range(19)] + [0.92, 0.94, 0.96, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 1]
SHARES = np.round(np.array(_SHARES) * 2**16) / 2**16  # so that float32 adds them up to exactly 1

# `errors` has what each channel of the evidence is about, in the order of `MemoryLayout`.
_EVIDENCE = """
    errors = Concat <axis = 1> (surprise, surprise, surprise, remembered_novelty)
    capped = Mul(errors, inverse_caps)
    bounded = Tanh(capped)
    squared_part = Mul(bounded, squared_gains)
    gains = Add(squared_part, plain_gains)
    newest = Mul(bounded, gains)
    kept = Mul(previous_evidence, kept_shares)
    evidence = Sum(kept, newest, offsets)
"""
# The shares are a column, since onnxruntime before 1.32 cannot multiply a matrix that has no rows by a vector.
_SCORES = """
    novelty_column = Unsqueeze(novelty, second_axis)
    novelty_parts = Gemm(novelty_column, novelty_slopes, novelty_starts)
    novelty_passed = Clip(novelty_parts, zero, one)
    uncertainty_column = MatMul(novelty_passed, shares)
    uncertainty = Squeeze(uncertainty_column, second_axis)
    rows = Shape <end = 1> (surprise)
    remembered_novelty = Slice(novelty_column, first_row, rows)
    {evidence}
    level_column = ReduceMax(evidence, second_axis)
    level = Squeeze(level_column, second_axis)
    level_parts = Gemm(level_column, level_slopes, level_starts)
    level_passed = Clip(level_parts, zero, one)
    episode_column = MatMul(level_passed, shares)
    episode_uncertainty = Squeeze(episode_column, second_axis)
"""


def evidence_graph(layout: MemoryLayout, means: Floats, scales: Floats, rate: float = RATE) -> onnx.GraphProto:
    """The part of the monitor that adds one step to the running averages. `monitor_graph` explains the arguments."""
    inputs = "float[rows, ?] surprise, float[rows, 1] remembered_novelty, float[rows, ?] previous_evidence"
    constants = _evidence_constants(layout, means, scales, rate)
    return graph_from_text(inputs, "float[rows, ?] evidence", _EVIDENCE, constants)


def monitor_graph(
    layout: MemoryLayout, means: Floats, scales: Floats, novelty_quantiles: Doubles, level_quantiles: Doubles
) -> onnx.GraphProto:
    """From `novelty`, `surprise` and `previous_evidence` to the calibrated outputs.

    Args:
        means: (channels,), each channel's mean on healthy steps, which is taken off before it is averaged.
        scales: (channels,), what its average is then divided by.
        novelty_quantiles: the healthy steps' novelty at each of `SHARES`.
        level_quantiles: likewise for their `level`, which is the highest channel of the evidence.
    """
    constants = {
        **_evidence_constants(layout, means, scales, RATE),
        **_interpolation("novelty", novelty_quantiles),
        **_interpolation("level", level_quantiles),
        "shares": np.diff(SHARES)[:, None],
        "zero": 0.0,
        "one": 1.0,
        "second_axis": [1],
        "first_row": [0],
    }
    outputs = (
        "float[batch] uncertainty, float[remembered] episode_uncertainty, float[remembered] level, "
        f"float[remembered, {layout.channels}] evidence"
    )
    inputs = "float[batch] novelty, float[remembered, ?] surprise, float[remembered, ?] previous_evidence"
    return graph_from_text(inputs, outputs, _SCORES.format(evidence=_EVIDENCE), constants)


def kept_shares(layout: MemoryLayout, rate: float) -> np.ndarray:
    """How much of each channel's evidence is left a step later."""
    return layout.by_channel(1 - rate, 1 - rate, 1 - rate, novelty=0)  # novelty counts at once, and is not averaged


def _evidence_constants(layout: MemoryLayout, means: Floats, scales: Floats, rate: float) -> dict[str, ArrayLike]:
    kept = kept_shares(layout, rate)
    gains = (1 - kept) / scales
    return {
        "inverse_caps": 1 / layout.by_channel(SIZE_CAP, DIRECTION_CAP, -DIRECTION_CAP, NOVELTY_CAP),
        "squared_gains": layout.by_channel(1, 0, 0, 0) * gains,
        "plain_gains": layout.by_channel(0, 1, 1, 1) * gains,
        "offsets": -means * gains,
        "kept_shares": kept,
    }


def _interpolation(name: str, quantiles: Doubles) -> dict[str, ArrayLike]:
    """The slopes and offsets that give how far a score has passed from each quantile to the next, from 0 to 1.

    Equal quantiles are eased apart, so that no slope is infinite.
    """
    widths = np.maximum(np.diff(quantiles), 1e-4 * (1 + np.abs(quantiles[:-1])))
    return {f"{name}_slopes": 1 / widths[None], f"{name}_starts": -quantiles[:-1] / widths}
