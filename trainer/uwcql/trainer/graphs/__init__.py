"""ONNX graphs: tracing them from torch, writing them as text, and joining them."""

OPSET = 20
