"""A policy file, run in this process, with the client's interface."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from uwcql.client.policy import Observation, SplitSteps, Step, lane_ids, observation_array
from uwcql.protos.tensors import Floats, as_floats
from uwcql.serving.runtime.alarm import AlarmSettings, Fallback
from uwcql.serving.runtime.lanes import Lanes
from uwcql.serving.runtime.model import Model
from uwcql.support import defaults


class LocalPolicy:
    """A `Policy` that needs no server. It gives the answers that a server of the same file would."""

    def __init__(
        self,
        path: str | Path = defaults.POLICY_FILE,
        false_alarm_rate: float = defaults.FALSE_ALARM_RATE,
        fallback_action: Fallback | None = None,
    ) -> None:
        self.model = Model(Path(path), AlarmSettings(false_alarm_rate, fallback_action))
        self.card = self.model.card

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Does nothing. It is here so that a program can treat a local policy and a client alike."""

    def act(self, observation: Observation) -> Step:
        return self._decide(observation_array(observation, self.card), None)

    def score(self, observation: Observation, proposed_action: ArrayLike) -> Step:
        return self._decide(observation_array(observation, self.card), as_floats(proposed_action, "proposed action"))

    def _decide(self, given: Floats, proposed_actions: Floats | None) -> Step:
        step = self.model.decide(*self.model.checked(given, proposed_actions))
        return step if given.ndim == 2 else step.row(0)

    def episode(self) -> LocalEpisode:
        return LocalEpisode(self)


class LocalEpisode(nullcontext["LocalEpisode"], SplitSteps):
    """An `Episode` of a local policy. `send` decides at once, and keeps the answer for `receive`."""

    def __init__(self, policy: LocalPolicy) -> None:
        super().__init__(self)
        self._model, self._lanes = policy.model, Lanes(policy.model.memory_layout)
        self._answers: deque[Step] = deque()

    def send(
        self, observation: Observation, lanes: Sequence[int] = (), applied_action: ArrayLike | None = None
    ) -> None:
        given = observation_array(observation, self._model.card)
        rows = self._lanes.checked_rows(given, self._model.observation_size, ids := lane_ids(lanes))
        applied = None if applied_action is None else as_floats(applied_action, "applied action")
        step, _ = self._model.step(rows, self._lanes.for_step(ids, rows, applied, self._model.action_size))
        self._answers.append(step if given.ndim == 2 else step.row(0))
        self.unanswered += 1

    def receive(self) -> Step:
        self._count_answer()
        return self._answers.popleft()

    def reset(self, lanes: Sequence[int] | None = None) -> None:
        self._lanes.end(None if lanes is None else lane_ids(lanes))

    def clear_alarm(self, lanes: Sequence[int] | None = None) -> None:
        self._lanes.clear(None if lanes is None else lane_ids(lanes))

    def close(self) -> None:
        self.reset()
