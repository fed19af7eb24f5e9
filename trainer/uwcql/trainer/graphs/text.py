"""Small graphs written in ONNX's text syntax, for steps that have nothing to learn."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx.parser
from numpy.typing import ArrayLike


def graph_from_text(inputs: str, outputs: str, body: str, constants: Mapping[str, ArrayLike]) -> onnx.GraphProto:
    """A graph whose nodes are the lines of `body`.

    `inputs` and `outputs` are lists like "float[batch, 3] x, float[batch] y". Constants are float32 or int64.
    """
    graph = onnx.parser.parse_graph(f"part ({inputs}) => ({outputs}) {{ {body} }}")
    for node in graph.node:
        node.name = node.output[0]
    for name, value in constants.items():
        array = np.asarray(value)
        graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype("f4") if array.dtype.kind == "f" else array, name)
        )
    return graph
