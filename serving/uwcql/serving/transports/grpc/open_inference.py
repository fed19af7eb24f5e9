"""The Open Inference Protocol (KServe v2) over gRPC: health, metadata, and inference with no memory."""

import math
from typing import Any

import grpc
import numpy as np

from uwcql.client.policy import OUTPUTS
from uwcql.protos import open_inference_pb2 as messages
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats, as_floats
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.session import Session
from uwcql.serving.transports.grpc.handlers import call_handler
from uwcql.serving.transports.messages.coding import parse

SERVICE = "inference.GRPCInferenceService"
HEALTH_METHODS = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")
INPUTS = ("observation", "proposed_action")
# For each datatype that is accepted: its NumPy type, and the field that holds its values unless they are sent raw.
_DATATYPES: dict[str, tuple[np.dtype[Any], str]] = {
    "FP32": (np.dtype("<f4"), "fp32_contents"),
    "FP64": (np.dtype("<f8"), "fp64_contents"),
}


def open_inference_service(engine: Engine) -> grpc.GenericRpcHandler:
    calls = {
        "ServerLive": _server_live,
        "ServerReady": _server_ready,
        "ModelReady": _model_ready,
        "ServerMetadata": _server_metadata,
        "ModelMetadata": _model_metadata,
        "ModelInfer": _infer,
    }
    methods = {name: call_handler(engine, call) for name, call in calls.items()}
    return grpc.method_handlers_generic_handler(SERVICE, methods)


async def _server_live(session: Session, message: bytes) -> bytes:
    return messages.InferenceHealth(healthy=True).SerializeToString()


async def _server_ready(session: Session, message: bytes) -> bytes:
    return messages.InferenceHealth(healthy=not session.engine.admission.is_draining).SerializeToString()


async def _model_ready(session: Session, message: bytes) -> bytes:
    request = parse(message, messages.InferenceModelName)
    try:
        session.select(request.name, request.version)
    except PolicyError:
        return messages.InferenceHealth(healthy=False).SerializeToString()
    return await _server_ready(session, message)


async def _server_metadata(session: Session, message: bytes) -> bytes:
    from importlib.metadata import version  # too slow to import at start

    return messages.InferenceServer(name="uwcql", version=version("uwcql")).SerializeToString()


async def _model_metadata(session: Session, message: bytes) -> bytes:
    request = parse(message, messages.InferenceModelName)
    session.select(request.name, request.version)
    model = session.model
    reply = messages.InferenceModel(name=session.model_name, versions=[model.version], platform="onnxruntime_onnx")
    reply.inputs.add(name="observation", datatype="FP32", shape=[-1, model.observation_size])
    for name in model.outputs:
        reply.outputs.add(name=name, datatype="FP32", shape=[-1, model.action_size] if name == "action" else [-1])
    return reply.SerializeToString()


async def _infer(session: Session, message: bytes) -> bytes:
    request = parse(message, messages.InferenceRequest)
    session.select(request.model_name, request.model_version)
    model = session.model
    wanted = [output.name for output in request.outputs[: len(OUTPUTS) + 1]] or model.outputs
    if len(set(wanted) & set(model.outputs)) < len(wanted):
        raise PolicyError(f"The outputs are {', '.join(model.outputs)}. Ask for each at most once.")
    inputs = _read_inputs(request)
    if "proposed_action" in inputs:
        answer = await session.score(inputs["observation"], inputs["proposed_action"])
    else:
        answer = await session.act(inputs["observation"], alone=True)

    reply = messages.InferenceResponse(model_name=session.model_name, model_version=model.version, id=request.id)
    for name in wanted:
        values = getattr(answer.batch.step, name)  # the batch is this request's alone, and always has a row axis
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
