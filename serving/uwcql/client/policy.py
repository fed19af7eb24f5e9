"""What a policy answers, and the interface that a local file and a remote server both meet."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from uwcql.protos.card import dict_entries, flatten_observation
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest
from uwcql.protos.policy_pb2 import ModelCard, ObservationField
from uwcql.protos.tensors import Flags, Floats, as_floats

Observation = ArrayLike | Mapping[str, Any]


class Step(NamedTuple):
    """A policy's answer: the action, its scores, and the state of the alarm.

    One observation gives an action of shape (size,) and one of each other value. A batch adds a first axis to each.
    The two Q outputs are None if the policy has no trained critic. Outside an episode the alarm is always off.
    """

    action: Floats
    q_value: Floats | None
    q_variance: Floats | None
    novelty: Floats
    uncertainty: Floats
    alarm_level: Floats
    alarm: Flags
    fallback: Flags
    suspects: Sequence[Any]

    def row(self, index: int | slice) -> "Step":
        """A batch's row, or some of its rows."""
        return Step._make([None if values is None else values[index] for values in self])


# The tensors of a policy file that a step holds.
OUTPUTS = Step._fields[:5]
Q_OUTPUTS = ("q_value", "q_variance")


class SplitSteps:
    """Gives an episode `act`, made of its `send` and `receive`, and counts the sends that await a `receive`."""

    unanswered = 0

    def act(
        self: Any, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> Step:
        if self.unanswered:
            self._forget_failed_sends()
        if self.unanswered:
            raise PolicyError(
                "An earlier `send` has had no `receive`, so `act` would get its answer.", "FAILED_PRECONDITION"
            )
        self.send(observation, lanes, applied_action)
        step: Step = self.receive()
        return step

    def _forget_failed_sends(self) -> None:
        """Stop counting the sends that have failed and were never received, so that `act` can go on."""

    def _count_answer(self) -> None:
        if not self.unanswered:
            raise PolicyError("There is nothing to receive: `send` comes first.", "FAILED_PRECONDITION")
        self.unanswered -= 1


class Episode(Protocol):
    """A run of steps with a memory and an alarm, or several such runs side by side, each in its own lane."""

    def act(self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None) -> Step:
        """Decide one step. To run several episodes together, send a row for each and its id in `lanes`.

        `applied_action` is what led to this observation, if that was not the action served.
        """

    def send(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> None:
        """The first half of `act`. Other work, or other lanes' steps, can go on while the server decides."""

    def receive(self) -> Step:
        """The answer to the oldest `send` that has had none."""

    def reset(self, lanes: Sequence[int] | None = None) -> None:
        """End these lanes' episodes, or all. A later row with one of their ids starts a new one."""

    def clear_alarm(self, lanes: Sequence[int] | None = None) -> None:
        """Turn these lanes' alarms off, or all, and drop their evidence."""


class Policy(Protocol):
    """What `LocalPolicy` and `PolicyClient` both offer."""

    @property
    def card(self) -> ModelCard: ...

    def act(self, observation: Observation) -> Step:
        """Decide for one observation or a batch of them."""

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        """Score a proposed action. The step's `action` is still the policy's own."""

    def episode(self) -> AbstractContextManager[Episode]: ...


def is_labelled(observation: Any) -> bool:
    """Whether an observation's values go by name and not by position: a dict, a pandas row or a data frame."""
    if type(observation) is np.ndarray:  # the usual case, and far quicker to test
        return False
    labels = observation.keys() if hasattr(observation, "keys") else getattr(observation, "columns", ())
    return isinstance(observation, Mapping) or any(isinstance(label, str) for label in labels)


def by_name(observation: Any, fields: Sequence[ObservationField]) -> Floats:
    """A labelled observation as an array in the order of `fields`: a batch for a data frame, or else one row."""
    is_frame = hasattr(observation, "columns")
    entries = {name: observation[name] for name in (observation.columns if is_frame else observation.keys())}
    return flatten_observation(entries, fields, batch=is_frame)


def observation_array(observation: Observation, card: ModelCard) -> Floats:
    if is_labelled(observation):
        return by_name(observation, dict_entries(card))
    return as_floats(observation, "observation")


def lane_ids(lanes: Sequence[int]) -> Sequence[int]:
    """The ids as plain integers, checked as the wire would check them."""
    if type(lanes) is tuple and not lanes:
        return lanes
    try:
        return PackedRequest(lanes=list(lanes)).lanes[:]
    except (TypeError, ValueError):
        raise PolicyError("Lanes must be a list of whole numbers from 0 to 2**32 - 1.") from None
