"""The Open Inference Protocol (KServe v2) over gRPC: health, metadata, and inference with no memory."""

import math
import time
from typing import Any

import grpc
import numpy as np

from uwcql.client.policy import OUTPUTS
from uwcql.protos import open_inference_pb2 as messages
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats, as_floats
from uwcql.serving.engine.admission import Admission, Call
from uwcql.serving.engine.catalog import Catalog, NamedModel
from uwcql.serving.runtime.model import Model

SERVICE = "inference.GRPCInferenceService"
HEALTH_METHODS = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")
INPUTS = ("observation", "proposed_action")
_DATATYPES: dict[str, tuple[np.dtype[Any], str]] = {
    "FP32": (np.dtype("<f4"), "fp32_contents"),
    "FP64": (np.dtype("<f8"), "fp64_contents"),
}


class OpenInferenceService:
    def __init__(self, catalog: Catalog, gate: Admission) -> None:
        self._catalog, self._gate = catalog, gate

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._infer,
        }
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.unary_unary_rpc_method_handler(self._gate.guarded(method)) for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _find(self, name: str, version: str) -> tuple[NamedModel, Model]:
        served = self._catalog.find(name)
        model = served.file.model
        if version not in ("", model.version):
            raise PolicyError(
                f"The version of {served.name} is {model.version}. Leave it out to get the newest.", "NOT_FOUND"
            )
        return served, model

    async def _server_live(self, _message: bytes, _: Call) -> bytes:
        return messages.InferenceHealth(healthy=True).SerializeToString()

    async def _server_ready(self, _message: bytes, _: Call) -> bytes:
        return messages.InferenceHealth(healthy=not self._gate.is_draining).SerializeToString()

    async def _model_ready(self, message: bytes, call: Call) -> bytes:
        request = messages.InferenceModelName.FromString(message)
        try:
            self._find(request.name, request.version)
        except PolicyError:
            return messages.InferenceHealth(healthy=False).SerializeToString()
        return await self._server_ready(message, call)

    async def _server_metadata(self, _message: bytes, _: Call) -> bytes:
        from importlib.metadata import version  # too slow to import at start

        return messages.InferenceServer(name="uwcql", version=version("uwcql")).SerializeToString()

    async def _model_metadata(self, message: bytes, _: Call) -> bytes:
        request = messages.InferenceModelName.FromString(message)
        served, model = self._find(request.name, request.version)
        reply = messages.InferenceModel(name=served.name, versions=[model.version], platform="onnxruntime_onnx")
        reply.inputs.add(name="observation", datatype="FP32", shape=[-1, model.observation_size])
        for name in model.outputs:
            reply.outputs.add(name=name, datatype="FP32", shape=[-1, model.action_size] if name == "action" else [-1])
        return reply.SerializeToString()

    async def _infer(self, message: bytes, call: Call) -> bytes:
        started, request = time.perf_counter(), messages.InferenceRequest.FromString(message)
        served, model = self._find(request.model_name, request.model_version)
        call.model = served.name
        wanted = [output.name for output in request.outputs[: len(OUTPUTS) + 1]] or model.outputs
        if len(set(wanted) & set(model.outputs)) < len(wanted):
            raise PolicyError(f"The outputs are {', '.join(model.outputs)}. Ask for each at most once.")
        inputs = _read_inputs(request)
        rows, proposals = model.checked(inputs["observation"], inputs.get("proposed_action"))
        step = await self._gate.run(len(rows), lambda: model.decide(rows, proposals))
        if proposals is None:
            served.count(rows, step, 0, time.perf_counter() - started)

        reply = messages.InferenceResponse(model_name=served.name, model_version=model.version, id=request.id)
        for name in wanted:
            values = getattr(step, name)
            reply.outputs.add(name=name, datatype="FP32", shape=values.shape)
            reply.raw_output_contents.append(values.tobytes())
        return reply.SerializeToString()


def _read_inputs(request: messages.InferenceRequest) -> dict[str, Floats]:
    names = sorted(tensor.name for tensor in request.inputs[: len(INPUTS) + 1])
    if names not in ([INPUTS[0]], [*INPUTS]) or len(request.raw_input_contents) not in (0, len(names)):
        raise PolicyError("Send the input `observation` and, if you wish, `proposed_action`: both raw, or neither.")
    raw = request.raw_input_contents or [None] * len(names)
    return {tensor.name: _read_input(tensor, content) for tensor, content in zip(request.inputs, raw, strict=True)}


def _read_input(tensor: messages.InferenceTensor, raw: bytes | None) -> Floats:
    if tensor.datatype not in _DATATYPES:
        raise PolicyError(f"The input {tensor.name} must be FP32 or FP64.")
    dtype, field = _DATATYPES[tensor.datatype]
    content = np.asarray(getattr(tensor.contents, field), dtype).tobytes() if raw is None else raw
    shape = tensor.shape[:3]
    if len(shape) not in (1, 2) or min(shape) < 1 or math.prod(shape) * dtype.itemsize != len(content):
        raise PolicyError(f"The input {tensor.name} must be one row or a batch, with values that fill its shape.")
    return as_floats(np.frombuffer(content, dtype).reshape(shape), tensor.name)
