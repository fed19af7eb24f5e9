"""How both peers run the policy file: as uwcql does, on one thread and in passes that fit the cache."""

import os

import numpy as np
import onnxruntime

OUTPUTS = ["action", "q_value", "q_variance", "novelty", "uncertainty"]

_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads, _options.log_severity_level = 1, 3
_session = onnxruntime.InferenceSession(os.environ["POLICY"], _options, providers=["CPUExecutionProvider"])


def decide(rows):
    if len(rows) <= 32:
        return _session.run(OUTPUTS, {"observation": rows})
    passes = [decide(rows[start : start + 32]) for start in range(0, len(rows), 32)]
    return [np.concatenate(parts) for parts in zip(*passes, strict=True)]
