"""A custom MLServer runtime, with raw tensors."""

import numpy as np
from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput
from peer_session import OUTPUTS, decide


class Policy(MLModel):
    async def predict(self, payload):
        [tensor] = payload.inputs
        outputs = decide(np.array(tensor.data.root, np.float32).reshape(tensor.shape))
        tensors = [
            ResponseOutput(name=name, shape=list(values.shape), datatype="FP32", data=values.ravel().tolist())
            for name, values in zip(OUTPUTS, outputs, strict=True)
        ]
        return InferenceResponse(model_name=self.name, outputs=tensors)

    async def predict_stream(self, payloads):
        async for payload in payloads:
            yield await self.predict(payload)
