"""A policy file's graph in onnxruntime."""

from collections.abc import Sequence

import numpy as np
import onnxruntime

from uwcql.protos.card import METADATA_KEY, card_from_json
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.tensors import Floats

# Each row fans out over the dropout masks, and this many keep that within the CPU's cache.
ROWS_PER_PASS = 16


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the default pool spins on a whole core between requests
    options.log_severity_level = 4  # failures are raised; do not print them as well
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class PolicyGraph:
    def __init__(self, content: bytes, source: object) -> None:
        try:
            self._session = open_session(content)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise UwcqlError(f"{source} is damaged or is not an ONNX file: {first_line(error)}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise UwcqlError(f"{source} has no uwcql model card. Use a file that `uwcql export` wrote.")
        self.card = card_from_json(metadata[METADATA_KEY], source)

    def run(self, outputs: Sequence[str], inputs: dict[str, Floats]) -> list[Floats]:
        rows = len(inputs["observation"])
        if rows <= ROWS_PER_PASS:
            results: list[Floats] = self._session.run(outputs, inputs)
            return results
        passes = [
            self._session.run(outputs, {name: values[start : start + ROWS_PER_PASS] for name, values in inputs.items()})
            for start in range(0, rows, ROWS_PER_PASS)
        ]
        return [np.concatenate(parts) for parts in zip(*passes, strict=True)]
