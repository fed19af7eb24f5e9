"""From torch modules to ONNX graphs."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.detector.monitor import OPSET
from uwcql.trainer.exporting.parts import INPUTS, ActorAlone, ServedPolicy

# What each input's number of rows is called, and an example of it. Equal examples would be taken for one number.
_ROWS = dict(zip(INPUTS, [("batch", 4), ("proposals", 2), ("remembered", 3)], strict=True))


def trace_policy(policy: ServedPolicy, card: ModelCard) -> onnx.ModelProto:
    sizes = card.observation_size, card.action_size
    widths = dict(zip(INPUTS, (*sizes, sum(sizes) + MemoryLayout(card).channels), strict=True))
    model = _trace(policy, widths, policy.output_names)
    # An initializer with an input's name is that input's default.
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.zeros((0, widths[name]), "f4"), name) for name in INPUTS[1:]
    )
    return model


def trace_actor(actor: ActorAlone, card: ModelCard) -> onnx.ModelProto:
    return _trace(actor, {"observation": card.observation_size}, ["action"])


def _trace(module: nn.Module, input_widths: dict[str, int], outputs: list[str]) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(torch.zeros(_ROWS[name][1], width) for name, width in input_widths.items()),
            input_names=list(input_widths),
            output_names=outputs,
            dynamic_shapes=tuple({0: _ROWS[name][0]} for name in input_widths),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    _flatten_weights(graph)
    # The exporter's notes hold stack traces, with the paths of this machine.
    parts: list[Any] = [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]
    return model


def _flatten_weights(graph: onnx.GraphProto) -> None:
    """Drop the axis of members from weights that have one member: only then does onnxruntime prepare them ahead."""
    weights = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) == 3 and tensor.dims[0] == 1:
            del tensor.dims[0]
    del graph.value_info[:]
