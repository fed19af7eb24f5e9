"""What a user of tritonclient does. It prints what it saw as JSON."""

import json
import sys

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

client = triton.InferenceServerClient(sys.argv[1], channel_args=[("grpc.enable_http_proxy", 0)])
headers = {"authorization": "Bearer word"}


def infer(model="point", outputs=None, headers=headers, **arrays):
    inputs = [
        triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    wanted = outputs and list(map(triton.InferRequestedOutput, outputs))
    try:
        result = client.infer(model, inputs, outputs=wanted, request_id="7", headers=headers)
    except InferenceServerException as error:
        return error.status()
    assert result.get_response().id == "7"
    return {output.name: result.as_numpy(output.name).tolist() for output in result.get_response().outputs}


rows = np.float32([[1100, 7], [900, 7]])
seen = {
    "health": [client.is_server_live(), client.is_server_ready()],
    "ready": [client.is_model_ready(name, headers=headers) for name in ("point", "absent")],
    "server": client.get_server_metadata(headers).name,
    "model": client.get_model_metadata("point", headers=headers, as_json=True),
    "all": infer(observation=rows),
    "chosen": infer(observation=rows.astype(float), proposed_action=np.float32([[0], [0]]), outputs=["q_value"]),
    "refused": [
        infer("absent", observation=rows),
        infer(observation=rows * np.nan),
        infer(observation=rows.astype(int)),
        infer(observation=rows, headers=None),
    ],
}
print(json.dumps(seen))
