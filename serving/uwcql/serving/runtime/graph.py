"""A policy file's graph in onnxruntime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_file import not_onnx, verified_card
from uwcql.protos.tensors import Floats
from uwcql.support.out_of_memory import lack_of_memory

# Each row fans out over the dropout masks, and this many keep that within the CPU's cache.
ROWS_PER_PASS = 32
# A large batch is shared out over the cores, in place of onnxruntime's own threads, which would spin.
ROWS_PER_THREAD, HELPERS = 64, min(os.cpu_count() or 1, 4) - 1
_helpers = ThreadPoolExecutor(max(1, HELPERS), "uwcql-graph")


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the default pool spins on a whole core between requests
    options.log_severity_level = 4  # failures are raised; do not print them as well
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class PolicyGraph:
    def __init__(self, content: bytes, source: object) -> None:
        self.card = verified_card(content, source)
        try:
            self._session = open_session(content)
        except Exception as error:  # onnxruntime's errors share no narrower base
            if lack_of_memory(error):
                raise UwcqlError(f"There is not enough memory to load {source}.") from error
            raise not_onnx(source, error) from error

    def run(self, outputs: Sequence[str], inputs: dict[str, Floats]) -> list[Floats]:
        rows = len(inputs["observation"])
        if rows <= ROWS_PER_PASS:
            results: list[Floats] = self._session.run(outputs, inputs)
            return results
        starts = range(0, rows, ROWS_PER_PASS)
        untaken, passes = iter(starts), dict[int, list[Floats]]()

        def take_passes() -> None:
            for start in untaken:
                part = {name: values[start : start + ROWS_PER_PASS] for name, values in inputs.items()}
                passes[start] = self._session.run(outputs, part)

        # This thread takes passes too, so it never waits for helpers that are busy with another request.
        helping = [_helpers.submit(take_passes) for _ in range(min(HELPERS, (rows - 1) // ROWS_PER_THREAD))]
        take_passes()
        for helper in helping:
            if not helper.cancel():
                helper.result()
        return [np.concatenate(parts) for parts in zip(*map(passes.get, starts), strict=True)]
