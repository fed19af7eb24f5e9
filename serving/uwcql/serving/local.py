"""A policy file, run in this process. All checks of inputs and outputs are here, for the server too."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, Step, observation_array, step_from
from uwcql.protos import defaults
from uwcql.protos.card import METADATA_KEY, card_from_json
from uwcql.protos.errors import PolicyError, UwcqlError, first_line
from uwcql.protos.tensors import Floats, as_floats

# Each row fans out over the dropout masks, and this many keep that within the CPU's cache.
ROWS_PER_PASS = 16


class LocalPolicy:
    def __init__(self, path: str | Path = defaults.POLICY_FILE) -> None:
        path = Path(path)
        if not path.is_file():
            raise UwcqlError(f"There is no policy file at {path}. `uwcql export` writes one from a run.")
        self.name = path.stem
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the default pool spins on a whole core between requests
        options.log_severity_level = 4  # failures are raised; do not print them as well
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise UwcqlError(f"{path} is damaged or is not an ONNX file: {first_line(error)}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise UwcqlError(f"{path} has no uwcql model card. Use a file that `uwcql export` wrote.")
        self.card = card_from_json(metadata[METADATA_KEY], path)
        self._outputs = [name for name in Step._fields if name not in self.card.absent_outputs]
        try:
            self._action_low = np.array(self.card.action_low, dtype=np.float32)
            self._action_high = np.array(self.card.action_high, dtype=np.float32)
            self.act(np.zeros(self.card.observation_size))
        except Exception as error:
            raise UwcqlError(f"{path} failed a trial decision: {first_line(error)}") from error

    def act(self, observation: Observation, lanes: Sequence[int] = ()) -> Step:
        observations = _checked(observation_array(observation, self), "observation", self.card.observation_size)
        rows = observations.size // observations.shape[-1]
        if len(lanes) and not len(lanes) == len(set(lanes)) == rows:
            raise PolicyError(f"Each of the {rows} rows needs a lane of its own: no lane may be missing or repeat.")
        return self._decide(observation=observations)

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        observations = _checked(observation_array(observation, self), "observation", self.card.observation_size)
        actions = _checked(as_floats(proposed_action, "proposed action"), "proposed action", self.card.action_size)
        if actions.shape[:-1] != observations.shape[:-1]:
            raise PolicyError(
                f"Each observation needs one proposed action, but the shapes are {observations.shape} "
                f"and {actions.shape}."
            )
        return self._decide(observation=observations, proposed_action=actions)

    def episode(self) -> nullcontext["LocalPolicy"]:
        return nullcontext(self)

    def _decide(self, **inputs: Floats) -> Step:
        if inputs["observation"].ndim == 1:
            outputs = self._run({name: row[None] for name, row in inputs.items()})
            return step_from({name: rows[0] for name, rows in zip(self._outputs, outputs, strict=True)})
        passes = [
            self._run({name: rows[start : start + ROWS_PER_PASS] for name, rows in inputs.items()})
            for start in range(0, len(inputs["observation"]), ROWS_PER_PASS)
        ]
        return step_from({name: np.concatenate(parts) for name, *parts in zip(self._outputs, *passes, strict=True)})

    def _run(self, inputs: dict[str, Floats]) -> list[Floats]:
        outputs: list[Floats] = self._session.run(self._outputs, inputs)
        actions = outputs[0]
        within_bounds = ((actions >= self._action_low) & (actions <= self._action_high)).all()
        if not (within_bounds and np.isfinite(np.concatenate(outputs, axis=None)).all()):
            raise PolicyError("The model's answer was not finite or not within bounds, and was withheld.", "INTERNAL")
        return outputs


def _checked(array: Floats, name: str, size: int) -> Floats:
    if array.ndim not in (1, 2) or array.shape[-1] != size or not array.size:
        raise PolicyError(f"The {name} has shape {array.shape}, but the model takes ({size},) or (rows, {size}).")
    if array.size > defaults.MAX_ROWS * size:
        raise PolicyError(
            f"The request has {len(array)} rows, and the limit is {defaults.MAX_ROWS}.", "RESOURCE_EXHAUSTED"
        )
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        kind = "NaN" if np.isnan(array[*index]) else "infinity"
        raise PolicyError(f"The {name} has {kind} at index {index}; every value must be finite.")
    return array
