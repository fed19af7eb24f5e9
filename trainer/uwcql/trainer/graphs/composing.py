"""Joining graphs by the names of their inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from uwcql.trainer.graphs import OPSET

# The oldest IR version that has our opset. A runtime refuses a newer one than it knows, even if nothing new is used.
IR_VERSION = 9


def as_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)])


def attach(whole: onnx.GraphProto, name: str, part: onnx.GraphProto) -> None:
    """Add `part` to the end of `whole`, in place of any part of this name that is there already.

    Each input of `part` reads the tensor of that name in `whole`, or else becomes an input of `whole`.
    Its outputs become outputs of `whole`, and all its other names get the prefix `name/`.
    """
    prefix = f"{name}/"
    part = onnx.compose.add_prefix_graph(part, prefix, rename_inputs=False, rename_outputs=False)
    _remove(whole.node, lambda old: old.startswith(prefix))
    _remove(whole.initializer, lambda old: old.startswith(prefix))
    _remove(whole.output, {output.name for output in part.output}.__contains__)
    known = {tensor.name for tensor in whole.input}.union(*(node.output for node in whole.node))
    whole.input.extend(tensor for tensor in part.input if tensor.name not in known)
    whole.node.extend(part.node)
    whole.initializer.extend(part.initializer)
    whole.output.extend(part.output)


def keep_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Drop the outputs that are not among `names`, and put the others in that order."""
    _remove(graph.output, lambda name: name not in names)
    graph.output.sort(key=lambda output: names.index(output.name))


def share_equal_constants(graph: onnx.GraphProto) -> None:
    """Keep one of each set of equal constants, so that onnxruntime can merge the steps that several parts share."""
    first_names, renamed = dict[tuple[Any, ...], str](), dict[str, str]()
    for tensor in graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        renamed[tensor.name] = first_names.setdefault((values.dtype, values.shape, values.tobytes()), tensor.name)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    _remove(graph.initializer, lambda name: renamed[name] != name)


def _remove(parts: Any, is_unwanted: Callable[[str], bool]) -> None:
    for index in reversed([index for index, part in enumerate(parts) if is_unwanted(part.name)]):
        del parts[index]
