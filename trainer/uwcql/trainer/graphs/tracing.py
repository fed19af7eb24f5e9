"""From torch modules to ONNX graphs."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import nn

from uwcql.trainer.graphs import OPSET


def trace(module: nn.Module, inputs: Mapping[str, tuple[str, int]], outputs: Sequence[str]) -> onnx.GraphProto:
    """`inputs` gives each argument of `module` its name, and then a name for its number of rows and its width."""
    # Each kind of rows has fewer in its example than the kind before, or the exporter would take them for one number.
    example_rows = {rows: 2 + len(inputs) - index for index, (rows, _) in enumerate(inputs.values())}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(torch.zeros(example_rows[rows], width) for rows, width in inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=tuple({0: rows} for rows, _ in inputs.values()),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    graph: onnx.GraphProto = program.model_proto.graph
    _flatten_weights(graph)
    # The exporter's notes hold stack traces, with the paths of this machine.
    parts: list[Any] = [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]
    return graph


def _flatten_weights(graph: onnx.GraphProto) -> None:
    """Drop the axis of members from weights that have one member: only then does onnxruntime prepare them ahead."""
    weights = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) == 3 and tensor.dims[0] == 1:
            del tensor.dims[0]
    del graph.value_info[:]
