"""Deciding for all the small requests that are waiting in one pass through the model."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from uwcql.client.policy import Step
from uwcql.client.wire import Replies
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.catalog import NamedModel
from uwcql.serving.runtime.lanes import Lane
from uwcql.serving.runtime.model import Model

# More requests than this share the fixed cost of a pass no better.
FULL_BATCH = 64


class Job:
    """One checked request. `lanes` is empty for a call."""

    __slots__ = ("is_batch", "lane_ids", "lanes", "model", "observations", "outcome", "served", "started")

    def __init__(
        self,
        served: NamedModel,
        model: Model,
        observations: Floats,
        is_batch: bool,
        lanes: Sequence[Lane] = (),
        lane_ids: Sequence[int] = (),
    ) -> None:
        self.served, self.model, self.observations, self.is_batch = served, model, observations, is_batch
        self.lanes, self.lane_ids = lanes, lane_ids
        self.started = time.perf_counter()
        self.outcome: bytes | Exception | None = None


# The arguments of `NamedModel.count`.
Counts = tuple[Floats, Step, int, float]


def decide(jobs: Sequence[Job]) -> Counts:
    """Give each its reply. They are all calls or all steps, of one model."""
    first = jobs[0]
    observations = first.observations if len(jobs) == 1 else np.concatenate([job.observations for job in jobs])
    if first.lanes:
        step, new_alarms = first.model.step(observations, [lane for job in jobs for lane in job.lanes])
    else:
        step, new_alarms = first.model.decide(observations), 0
    replies, start = Replies(step, first.model.version), 0
    for job in jobs:
        rows = len(job.observations)
        job.outcome = replies.encode(start, rows, job.is_batch, job.lane_ids)
        start += rows
    return observations, step, new_alarms, time.perf_counter() - first.started


class Batcher:
    """It never waits for requests to come: a batch closes at the first turn of the event loop that adds nothing."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[Model, bool], list[tuple[Job, asyncio.Future[None]]]] = {}

    async def answer(self, job: Job, is_alone: bool) -> bytes:
        if is_alone:
            _settle([job])
        else:
            loop, kind = asyncio.get_running_loop(), (job.model, not job.lanes)
            if kind not in self._waiting:
                self._waiting[kind] = []
                loop.call_soon(self._close, kind, 0)
            self._waiting[kind].append((job, settled := loop.create_future()))
            await settled
        if isinstance(job.outcome, bytes):
            return job.outcome
        assert job.outcome
        raise job.outcome

    def _close(self, kind: tuple[Model, bool], size_before: int) -> None:
        if size_before < (size := len(self._waiting[kind])) < FULL_BATCH:
            asyncio.get_running_loop().call_soon(self._close, kind, size)
            return
        if batch := [(job, settled) for job, settled in self._waiting.pop(kind) if not settled.cancelled()]:
            _settle([job for job, _ in batch])
        for _, settled in batch:
            settled.set_result(None)


def _settle(jobs: list[Job]) -> None:
    try:
        counts = decide(jobs)
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].outcome = error
        else:  # one row's failure must not become the others'
            for job in jobs:
                _settle([job])
    else:
        jobs[0].served.count(*counts)
