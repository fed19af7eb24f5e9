"""A policy file's graph in onnxruntime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_file import not_onnx, verified_card
from uwcql.protos.tensors import Floats
from uwcql.support.out_of_memory import out_of_memory_cause

# The graph computes each row once for each dropout mask. With this many rows at a time, that fits the CPU's cache.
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
    """A policy file that has passed its checks, ready to run. `source` is what error messages call it."""

    def __init__(self, content: bytes, source: object) -> None:
        self.card = verified_card(content, source)
        try:
            self._session = open_session(content)
        except Exception as error:  # onnxruntime's errors share no narrower base
            if out_of_memory_cause(error):
                raise UwcqlError(f"There is not enough memory to load {source}.") from error
            raise not_onnx(source, error) from error
        self.memory_layout = MemoryLayout(self.card)
        self._lacks_next_memory = all(output.name != "next_memory" for output in self._session.get_outputs())

    def run(self, names: Sequence[str], inputs: dict[str, Floats]) -> list[Floats]:
        """The outputs called `names`, in that order. Every file has `next_memory` here, however old it is."""
        if self._lacks_next_memory and "next_memory" in names:
            return self._run_and_join_memory(names, inputs)
        if len(inputs["observation"]) > ROWS_PER_PASS:
            return self._run_in_passes(names, inputs)
        outputs: list[Floats] = self._session.run(names, inputs)
        return outputs

    def _run_and_join_memory(self, names: Sequence[str], inputs: dict[str, Floats]) -> list[Floats]:
        """`run` for a file that was written before graphs returned `next_memory`, and gives only its parts."""
        asked = list({*names, "action", "evidence"} - {"next_memory"})
        outputs = dict(zip(asked, self.run(asked, inputs), strict=True))
        outputs["next_memory"] = self.memory_layout.join(inputs["observation"], outputs["action"], outputs["evidence"])
        return [outputs[name] for name in names]

    def _run_in_passes(self, names: Sequence[str], inputs: dict[str, Floats]) -> list[Floats]:
        rows = len(inputs["observation"])
        starts = range(0, rows, ROWS_PER_PASS)
        untaken, passes = iter(starts), dict[int, list[Floats]]()

        def take_passes() -> None:
            for start in untaken:
                part = {name: values[start : start + ROWS_PER_PASS] for name, values in inputs.items()}
                passes[start] = self._session.run(names, part)

        # This thread takes passes too, so it never waits for helpers that are busy with another request.
        helping = [_helpers.submit(take_passes) for _ in range(min(HELPERS, (rows - 1) // ROWS_PER_THREAD))]
        take_passes()
        for helper in helping:
            if not helper.cancel():
                helper.result()
        return [np.concatenate(parts) for parts in zip(*map(passes.get, starts), strict=True)]
