"""A model that sees the served observations a moment later, and whose answers go only to Prometheus."""

from collections import deque
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import Metric

from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.reloading import ModelFile
from uwcql.serving.telemetry.metrics import UNCERTAINTY_BUCKETS, Histogram, counter, one_two_five

# With this many rows waiting, more are skipped: a shadow must never hold up or outgrow the server.
MAX_WAITING_ROWS = 20_000
ROWS_AT_A_TIME = 64


class Shadow:
    """Runs `file` on what the model called `followed` was asked, and measures how their answers differ."""

    def __init__(self, followed: str, file: ModelFile) -> None:
        self._labels, self.file = {"model": followed}, file
        self._waiting: deque[tuple[Floats, Floats]] = deque()
        self._offered = self._taken = self._skipped = self._failed = 0  # each is written by one thread
        self._uncertainty = Histogram("uwcql_shadow_uncertainty", "The shadow's uncertainty.", UNCERTAINTY_BUCKETS)
        self._disagreement = Histogram(
            "uwcql_shadow_disagreement",
            "Its action's distance from the served one, in half ranges.",
            [*one_two_five(-3, -1), 1.0, 2.0],
        )

    def offer(self, observations: Floats, served_actions: Floats) -> None:
        """Queue served decisions for `catch_up`. The event loop calls this, so it does no more than append."""
        if self._offered - self._taken > MAX_WAITING_ROWS:
            self._skipped += len(observations)
        else:
            self._offered += len(observations)
            self._waiting.append((observations, served_actions))

    def catch_up(self) -> None:
        """Decide for all that is queued, on the calling thread."""
        if not (taken := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        observations, served_actions = (np.concatenate(parts) for parts in zip(*taken, strict=True))
        model = self.file.model
        half_ranges = np.subtract(model.card.action_high, model.card.action_low) / 2
        for start in range(0, len(served_actions), ROWS_AT_A_TIME):
            rows = slice(start, start + ROWS_AT_A_TIME)
            try:
                step = model.decide(observations[rows])
            except PolicyError:
                self._failed += len(served_actions[rows])
                continue
            gaps = (step.action - served_actions[rows]) / np.where(half_ranges > 0, half_ranges, 1)
            self._disagreement.observe(np.sqrt(np.square(gaps).mean(axis=1)))
            self._uncertainty.observe(step.uncertainty)
        self._taken += len(served_actions)

    def families(self) -> Iterator[Metric]:
        yield from (self._uncertainty.family(self._labels), self._disagreement.family(self._labels))
        yield counter(
            "uwcql_shadow_skipped", "Decisions that the shadow missed.", self._labels, self._skipped + self._failed
        )
