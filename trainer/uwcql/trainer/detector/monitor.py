"""The end of a policy file's graph, which calibration writes: from surprise and novelty to evidence and uncertainty.

It is built here, and not traced from torch, so that `calibrate` can replace it in a file whose run is long gone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import ArrayLike
from onnx import numpy_helper

from uwcql.protos.tensors import Floats

OPSET = 20
# The weight of the newest step in a running average.
RATE = 0.02
# Impacts give a healthy robot huge errors for a step or two, so each step's evidence levels off at about these.
SIZE_CAP, DIRECTION_CAP, NOVELTY_CAP = 8, 5, 16
# The quantiles at which the calibration is exact. They crowd towards 1, where it matters.
_SHARES = [share / 20 for share in range(19)] + [0.92, 0.94, 0.96, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 1]
SHARES = np.round(np.array(_SHARES) * 2**16) / 2**16  # so that float32 adds them up to exactly 1
_PREFIX = "monitor/"

# The channels are each error's size, how far it is too high, and how far too low; and then novelty.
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


def evidence_model(means: Floats, scales: Floats, rate: float = RATE) -> onnx.ModelProto:
    """One step of the running averages alone. Each is of a channel less its mean, over its scale."""
    inputs = "float[rows, ?] surprise, float[rows, 1] remembered_novelty, float[rows, ?] previous_evidence"
    graph = _graph(f"({inputs}) => (float[rows, ?] evidence)", _EVIDENCE, _evidence_constants(means, scales, rate))
    return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])


def attach_monitor(
    policy: onnx.GraphProto, means: Floats, scales: Floats, novelty_quantiles: Floats, level_quantiles: Floats
) -> None:
    """Replaces any that the graph has. `policy` gives `novelty`, `surprise` and `previous_evidence`."""
    constants = {
        **_evidence_constants(means, scales, RATE),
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
        f"float[remembered, {len(means)}] evidence"
    )
    inputs = "float[batch] novelty, float[remembered, ?] surprise, float[remembered, ?] previous_evidence"
    monitor = _graph(f"({inputs}) => ({outputs})", _SCORES.format(evidence=_EVIDENCE), constants)
    monitor = onnx.compose.add_prefix_graph(monitor, _PREFIX, rename_inputs=False, rename_outputs=False)

    replaced = {"previous_evidence", *(output.name for output in monitor.output)}
    _remove(policy.node, lambda name: name.startswith(_PREFIX))
    _remove(policy.initializer, lambda name: name.startswith(_PREFIX))
    _remove(policy.output, replaced.__contains__)
    policy.node.extend(monitor.node)
    policy.initializer.extend(monitor.initializer)
    first_remembered = [output.name for output in policy.output].index("surprise")
    policy.output.insert(first_remembered, monitor.output[0])
    policy.output.extend(monitor.output[1:])


def kept_shares(channels: int, rate: float) -> np.ndarray:
    """How much of each channel's evidence is left a step later."""
    return _by_channel(channels, 1 - rate, 1 - rate, 1 - rate, 0)  # novelty counts at once


def _evidence_constants(means: Floats, scales: Floats, rate: float) -> dict[str, ArrayLike]:
    channels = len(means)
    kept = kept_shares(channels, rate)
    gains = (1 - kept) / scales
    return {
        "inverse_caps": 1 / _by_channel(channels, SIZE_CAP, DIRECTION_CAP, -DIRECTION_CAP, NOVELTY_CAP),
        "squared_gains": _by_channel(channels, 1, 0, 0, 0) * gains,
        "plain_gains": _by_channel(channels, 0, 1, 1, 1) * gains,
        "offsets": -means * gains,
        "kept_shares": kept,
    }


def _by_channel(channels: int, size: float, too_high: float, too_low: float, novelty: float) -> np.ndarray:
    return np.repeat(np.array([size, too_high, too_low, novelty], float), [channels // 3] * 3 + [1])


def _interpolation(name: str, quantiles: Floats) -> dict[str, ArrayLike]:
    """How far a score has passed from each quantile to the next. Equal quantiles are eased apart."""
    widths = np.maximum(np.diff(quantiles), 1e-4 * (1 + np.abs(quantiles[:-1])))
    return {f"{name}_slopes": 1 / widths[None], f"{name}_starts": -quantiles[:-1] / widths}


def _graph(signature: str, body: str, constants: dict[str, ArrayLike]) -> onnx.GraphProto:
    graph = onnx.parser.parse_graph(f"monitor {signature} {{ {body} }}")
    for node in graph.node:
        node.name = node.output[0]
    for name, value in constants.items():
        array = np.asarray(value)
        graph.initializer.append(
            numpy_helper.from_array(array.astype("f4") if array.dtype.kind == "f" else array, name)
        )
    return graph


def _remove(parts: Any, is_unwanted: Callable[[str], bool]) -> None:
    for index in reversed([index for index, part in enumerate(parts) if is_unwanted(part.name)]):
        del parts[index]
