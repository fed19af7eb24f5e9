"""A model that sees the served observations a moment later, and whose answers go only to Prometheus."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from prometheus_client.core import Metric

from uwcql.protos.errors import PolicyError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.reloading import ModelFile
from uwcql.serving.runtime.lanes import Lane
from uwcql.serving.runtime.model import Model
from uwcql.serving.telemetry.metrics import UNCERTAINTY_BUCKETS, Histogram, counter, one_two_five

# With this many rows waiting, more are skipped: a shadow must never hold up or outgrow the server.
MAX_WAITING_ROWS = 20_000
ROWS_AT_A_TIME = 64


class Followed(NamedTuple):
    """Served lanes before a step: their model's layout, and the memory that each had."""

    layout: MemoryLayout
    lanes: Sequence[Lane]
    memories: Sequence[bytes]


class _Offer(NamedTuple):
    """Served decisions. For a shadow with a history, each row has a lane of its own and the action that was applied."""

    observations: Floats
    served_actions: Floats
    model: Model | None = None
    lanes: Sequence[tuple[Lane, Floats | None]] = ()


class Shadow:
    """Runs `file` on what the model called `followed` was asked, and measures how their answers differ.

    One with a history follows each episode, and remembers the actions that were applied in it. It skips single calls.
    """

    def __init__(self, followed: str, file: ModelFile) -> None:
        self._labels, self.file = {"model": followed}, file
        self.has_history = file.model.signature.has_history
        self._waiting: deque[_Offer] = deque()
        self._offered = self._taken = self._skipped = self._failed = 0  # each is written by one thread
        self._uncertainty = Histogram("uwcql_shadow_uncertainty", "The shadow's uncertainty.", UNCERTAINTY_BUCKETS)
        self._disagreement = Histogram(
            "uwcql_shadow_disagreement",
            "Its action's distance from the served one, in half ranges.",
            [*one_two_five(-3, -1), 1.0, 2.0],
        )

    def offer(self, observations: Floats, served_actions: Floats, followed: Followed | None) -> None:
        """Queue served decisions for `catch_up`. The event loop calls this, so it does little more than append."""
        if self._offered - self._taken > MAX_WAITING_ROWS or (self.has_history and not followed):
            self._skipped += len(observations)
            for lane in followed.lanes if followed else ():
                lane.shadow = None  # its past now has a hole
            return
        self._offered += len(observations)
        if followed:
            model = self.file.model
            self._waiting.append(_Offer(observations, served_actions, model, [*_own_lanes(model, followed)]))
        else:
            self._waiting.append(_Offer(observations, served_actions))

    def catch_up(self) -> None:
        """Decide for all that is queued, on the calling thread."""
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for offer in taken if self.has_history else _in_even_parts(taken):
            try:
                self._compare(offer)
            except PolicyError:
                self._failed += len(offer.observations)
            self._taken += len(offer.observations)

    def _compare(self, offer: _Offer) -> None:
        model = offer.model or self.file.model
        for lane, applied in offer.lanes:
            if applied is not None:
                lane.memory = model.memory_layout.with_action(lane.memory, applied)
        lanes = [lane for lane, _ in offer.lanes]
        step = model.step(offer.observations, lanes)[0] if lanes else model.decide(offer.observations)
        half_ranges = np.subtract(model.card.action_high, model.card.action_low) / 2
        gaps = (step.action - offer.served_actions) / np.where(half_ranges > 0, half_ranges, 1)
        self._disagreement.observe(np.sqrt(np.square(gaps).mean(axis=1)))
        self._uncertainty.observe(step.uncertainty)

    def families(self) -> Iterator[Metric]:
        yield from (self._uncertainty.family(self._labels), self._disagreement.family(self._labels))
        yield counter(
            "uwcql_shadow_skipped", "Decisions that the shadow missed.", self._labels, self._skipped + self._failed
        )


def _own_lanes(model: Model, followed: Followed) -> Iterator[tuple[Lane, Floats | None]]:
    """The shadow's lane for each served one, and the action in force there, if that is known."""
    blank = followed.layout.blank()
    for lane, memory in zip(followed.lanes, followed.memories, strict=True):
        if not lane.shadow or lane.shadow[0] != model.version:
            lane.shadow = model.version, Lane(model.memory_layout.blank())
        yield lane.shadow[1], None if memory == blank else followed.layout.action_of(memory)


def _in_even_parts(offers: Sequence[_Offer]) -> Iterator[_Offer]:
    if offers:
        observations = np.concatenate([offer.observations for offer in offers])
        served_actions = np.concatenate([offer.served_actions for offer in offers])
        for start in range(0, len(observations), ROWS_AT_A_TIME):
            yield _Offer(observations[start:][:ROWS_AT_A_TIME], served_actions[start:][:ROWS_AT_A_TIME])
