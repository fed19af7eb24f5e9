"""What a policy answers, and the interface that a local file and a remote server both meet."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from uwcql.protos.card import flatten_observation
from uwcql.protos.policy_pb2 import Decisions, ModelCard
from uwcql.protos.tensors import Floats, as_floats, read_tensor, write_tensor

Observation = ArrayLike | Mapping[str, Any]


class Step(NamedTuple):
    """One row in gives an action of shape (size,) and scalar scores. A batch adds a first axis to each.

    The two Q outputs are None if the policy has no trained critic.
    """

    action: Floats
    q_value: Floats | None
    q_variance: Floats | None
    novelty: Floats
    uncertainty: Floats


SCORES = Step._fields[1:]
Q_OUTPUTS = ("q_value", "q_variance")


def step_from(outputs: Mapping[str, Any]) -> Step:
    return Step._make(map(outputs.get, Step._fields))


class Episode(Protocol):
    def act(self, observation: Observation, lanes: Sequence[int] = ()) -> Step:
        """Decide one step. To run several episodes together, send a row for each and its id in `lanes`."""


class Policy(Protocol):
    @property
    def card(self) -> ModelCard: ...

    def act(self, observation: Observation) -> Step:
        """Decide for one observation or a batch of them."""

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        """Score a proposed action. The step's `action` is still the policy's own."""

    def episode(self) -> AbstractContextManager[Episode]: ...


def observation_array(observation: Observation, policy: Policy) -> Floats:
    """A dict stands for one row."""
    if isinstance(observation, Mapping):
        return flatten_observation(observation, policy.card.observation_fields)
    return as_floats(observation, "observation")


def write_step(decisions: Decisions, step: Step) -> None:
    write_tensor(decisions.action, step.action)
    for name, scores in zip(SCORES, step[1:], strict=True):
        if scores is not None:
            getattr(decisions, name).extend(scores.tolist() if scores.ndim else (float(scores),))


def read_step(decisions: Decisions) -> Step:
    action = read_tensor(decisions.action, "action")
    outputs: dict[str, Any] = {"action": action}
    for name in SCORES:
        if column := getattr(decisions, name):
            outputs[name] = np.array(column, dtype=np.float32) if action.ndim == 2 else np.float32(column[0])
    return step_from(outputs)
