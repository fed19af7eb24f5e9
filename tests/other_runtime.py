"""A user of a policy file who has only NumPy and onnxruntime. It saves the answers to each choice of inputs."""

import itertools
import sys

import numpy as np
import onnxruntime


def answers(path):
    session, found = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), {}
    sizes = {tensor.name: tensor.shape[-1] for tensor in session.get_outputs()}
    required = [tensor.name for tensor in session.get_inputs()]
    optional = [tensor.name for tensor in session.get_overridable_initializers()]
    for rows, count in itertools.product((1, 3), range(len(optional) + 1)):
        observation, action = np.float32([[850, 7], [1000, 7], [1100, 7]])[:rows], np.full((rows, 1), 60, "f4")
        memory = np.hstack(
            [observation - np.float32([9, 0]), action, np.ones((rows, sizes.get("next_memory", 3) - 3), "f4")]
        )
        inputs = {"observation": observation, "proposed_action": action, "memory": memory}
        for given in itertools.combinations(sorted(optional), count):
            outputs = session.run(None, {name: inputs[name] for name in (*required, *given)})
            for tensor, output in zip(session.get_outputs(), outputs, strict=True):
                found[f"{tensor.name} of {rows} rows with {given}"] = output
    return found


if __name__ == "__main__":
    np.savez(sys.argv[2], **answers(sys.argv[1]))
