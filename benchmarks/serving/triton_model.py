"""A model for Triton's Python backend. It decides for all the requests of a dynamic batch in one pass."""

import numpy as np
import triton_python_backend_utils as triton
from peer_session import OUTPUTS, decide


class TritonPythonModel:
    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(request, "observation").as_numpy() for request in requests]
        outputs = decide(parts[0] if len(parts) == 1 else np.concatenate(parts))
        responses, start = [], 0
        for part in parts:
            rows = slice(start, start := start + len(part))
            tensors = [triton.Tensor(name, values[rows]) for name, values in zip(OUTPUTS, outputs, strict=True)]
            responses.append(triton.InferenceResponse(tensors))
        return responses
