"""Steps to and from the wire."""

from typing import Any

import numpy as np

from uwcql.client.policy import Step
from uwcql.protos.policy_pb2 import Decisions
from uwcql.protos.tensors import read_tensor, write_tensor

SCORES = Step._fields[1:6]


def write_step(decisions: Decisions, step: Step, one_row: bool) -> None:
    """`step` is a batch, even if it answers `one_row`."""
    write_tensor(decisions.action, step.action[0] if one_row else step.action)
    for name in SCORES:
        if (scores := getattr(step, name)) is not None:
            getattr(decisions, name).extend(scores.tolist())
    for row, suspects in enumerate(step.suspects):
        if suspects:
            decisions.alarms.add(row=row, suspects=suspects, fallback=bool(step.fallback[row]))


def read_step(decisions: Decisions) -> Step:
    action = read_tensor(decisions.action, "action")
    rows = len(decisions.novelty)
    scores: list[Any] = [
        np.array(column, np.float32) if (column := getattr(decisions, name)) else None for name in SCORES
    ]
    alarm, fallback = np.zeros((2, rows), bool)
    suspects: list[tuple[str, ...]] = [()] * rows
    for raised in decisions.alarms:
        alarm[raised.row], fallback[raised.row], suspects[raised.row] = True, raised.fallback, tuple(raised.suspects)
    step = Step._make([action.reshape(rows, -1), *scores, alarm, fallback, suspects])
    return step if action.ndim == 2 else step.row(0)
