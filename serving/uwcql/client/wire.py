"""Steps to and from the wire."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uwcql.client.policy import Step
from uwcql.protos.packed_pb2 import PackedDecisions, PackedResponse
from uwcql.protos.tensors import Floats

_NO_ALARM = np.False_, np.False_, ()


class Replies:
    """Encodes the replies to the requests of one batch. Each array is turned into bytes once, and then only cut."""

    def __init__(self, step: Step, model_version: str) -> None:
        self._step, self._version, self._action_size = step, model_version, step.action.shape[1]
        self._columns = [b"" if values is None else values.tobytes() for values in step[:6]]
        self._has_alarms = any(step.suspects)

    def encode(
        self, start: int, rows: int, is_batch: bool, lanes: Sequence[int] = (), memories: Sequence[bytes] = ()
    ) -> bytes:
        """The reply that holds `rows` rows from `start`. Unless `is_batch`, its one action has no row axis."""
        actions, q_value, q_variance, novelty, uncertainty, alarm_level = self._columns
        size, first, end = self._action_size, 4 * start, 4 * (start + rows)  # in bytes
        part, response = slice(first, end), PackedResponse()
        response.model_version = self._version
        decisions = response.decisions
        action = decisions.action
        if is_batch:
            action.shape.extend((rows, size))
        action.values = actions[size * first : size * end]
        decisions.q_value, decisions.q_variance = q_value[part], q_variance[part]
        decisions.novelty, decisions.uncertainty = novelty[part], uncertainty[part]
        decisions.alarm_level = alarm_level[part]
        if self._has_alarms:
            for row, suspects in enumerate(self._step.suspects[start : start + rows]):
                if suspects:
                    decisions.alarms.add(row=row, suspects=suspects, fallback=bool(self._step.fallback[start + row]))
        if lanes:
            response.lanes.extend(lanes)
        if memories:
            response.memories.extend(memories)
        return response.SerializeToString()


def read_step(decisions: PackedDecisions) -> Step:
    """The step in a reply. Its float arrays are writable views of one buffer, which takes a single copy to fill."""
    action, q_value, novelty = decisions.action, decisions.q_value, decisions.novelty
    columns = novelty, decisions.uncertainty, decisions.alarm_level, q_value, decisions.q_variance, action.values
    values: Floats = np.frombuffer(bytearray().join(columns), np.float32)
    rows, count = len(novelty) // 4, 5 if q_value else 3
    is_batch, scores, actions = len(action.shape) == 2, values[: count * rows], values[count * rows :]
    if is_batch:
        scores, actions = scores.reshape(count, rows), actions.reshape(rows, -1)
    q_outputs = (scores[3], scores[4]) if q_value else (None, None)
    alarms = _read_alarms(decisions, rows, is_batch) if is_batch or decisions.alarms else _NO_ALARM
    return Step._make((actions, *q_outputs, scores[0], scores[1], scores[2], *alarms))


def _read_alarms(decisions: PackedDecisions, rows: int, is_batch: bool) -> Sequence[Any]:
    alarm, fallback = np.zeros(rows, bool), np.zeros(rows, bool)
    suspects: list[tuple[str, ...]] = [()] * rows
    for raised in decisions.alarms:
        alarm[raised.row], fallback[raised.row], suspects[raised.row] = True, raised.fallback, tuple(raised.suspects)
    return (alarm, fallback, suspects) if is_batch else (alarm[0], fallback[0], suspects[0])
