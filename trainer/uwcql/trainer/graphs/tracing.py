"""From torch modules to ONNX graphs."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from uwcql.trainer.graphs import OPSET


class Part(nn.Module):
    """A module that is to become a graph. `inputs` and `outputs` name the arguments and results of its `forward`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call `forward` on those of `tensors` that are its inputs, and return its outputs by name."""
        results = self(*(tensors[name] for name in self.inputs))
        return dict(zip(self.outputs, (results,) if len(self.outputs) == 1 else results, strict=True))


def trace(parts: Mapping[str, Part], shapes: Mapping[str, tuple[str, int]]) -> dict[str, onnx.GraphProto]:
    """A graph for each of `parts`. For each input, `shapes` has a name for its number of rows, and its width.

    They go through the exporter side by side and are then cut apart, since each call costs it over half a second.
    """
    together = _SideBySide(parts.values())
    inputs = [shapes[name] for name in together.inputs]
    # Row counts with different names get different example sizes, or the exporter would take them for one number.
    example_rows = {rows: 2 + len(inputs) - index for index, (rows, _) in enumerate(inputs)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            together.eval(),
            ([torch.zeros(example_rows[rows], width) for rows, width in inputs],),
            input_names=together.inputs,
            output_names=[name for part in parts.values() for name in part.outputs],
            dynamic_shapes=([{0: rows} for rows, _ in inputs],),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    extractor = onnx.utils.Extractor(program.model_proto)
    models = {name: extractor.extract_model([*part.inputs], [*part.outputs]) for name, part in parts.items()}
    return {name: _tidied(model.graph) for name, model in models.items()}


class _SideBySide(nn.Module):
    def __init__(self, parts: Iterable[Part]) -> None:
        super().__init__()
        self._parts = list(parts)
        self.submodules = nn.ModuleList(self._parts)  # so that the exporter finds their weights
        self.inputs = list(dict.fromkeys(name for part in self._parts for name in part.inputs))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self.inputs, inputs, strict=True))
        return [output for part in self._parts for output in part.run(named).values()]


def _tidied(graph: onnx.GraphProto) -> onnx.GraphProto:
    _flatten_weights(graph)
    # The exporter's notes hold stack traces, with the paths of this machine.
    items: list[Any] = [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for item in items:
        del item.metadata_props[:]
    return graph


def _flatten_weights(graph: onnx.GraphProto) -> None:
    """Drop the axis of members from weights that have one member: only then does onnxruntime prepare them ahead."""
    weights = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) == 3 and tensor.dims[0] == 1:
            del tensor.dims[0]
    del graph.value_info[:]
