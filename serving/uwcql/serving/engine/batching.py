"""Deciding for all the small requests that are waiting in one pass through the model."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from uwcql.client.policy import Step
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.admission import INLINE_ROWS, Admission
from uwcql.serving.engine.answer import Answer, Batch
from uwcql.serving.engine.catalog import NamedModel
from uwcql.serving.engine.shadow import Followed
from uwcql.serving.runtime.lanes import Lane
from uwcql.serving.runtime.model import Model

# A batch closes at this many requests, since the fixed cost of a pass is by then spread thin enough.
FULL_BATCH = 64

# Requests share a batch if they have the same model, and are all calls (True) or all steps of episodes (False).
_BatchKey = tuple[Model, bool]


class Request:
    """A checked call or step on its way through the batcher. `lanes` has a lane for each row, or none for a call."""

    __slots__ = ("has_row_axis", "lanes", "model", "named", "observations", "outcome", "started")

    def __init__(
        self, named: NamedModel, model: Model, observations: Floats, has_row_axis: bool, lanes: Sequence[Lane] = ()
    ) -> None:
        self.named, self.model, self.lanes = named, model, lanes
        self.observations, self.has_row_axis = observations, has_row_axis
        self.started = time.perf_counter()
        self.outcome: Answer | Exception | None = None


class Batcher:
    """Joins the requests that arrive together.

    It never waits for more to come: a batch closes at the first turn of the event loop that adds nothing to it.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._waiting: dict[_BatchKey, list[tuple[Request, asyncio.Future[None]]]] = {}

    async def answer(self, request: Request, alone: bool) -> Answer:
        """Decide for a request, and count it in the metrics. If `alone`, or if it is large, it joins no others."""
        if (rows := len(request.observations)) > INLINE_ROWS:
            request.named.count(*await self._admission.run(rows, lambda: _decide([request])))
        elif alone:
            _settle([request])
        else:
            loop, key = asyncio.get_running_loop(), (request.model, not request.lanes)
            if key not in self._waiting:
                self._waiting[key] = []
                loop.call_soon(self._close_unless_growing, loop, key, 0)
            self._waiting[key].append((request, settled := loop.create_future()))
            await settled
        if isinstance(request.outcome, Answer):
            return request.outcome
        assert request.outcome
        raise request.outcome

    def _close_unless_growing(self, loop: asyncio.AbstractEventLoop, key: _BatchKey, size_before: int) -> None:
        if size_before < (size := len(self._waiting[key])) < FULL_BATCH:
            loop.call_soon(self._close_unless_growing, loop, key, size)
            return
        if batch := [(request, settled) for request, settled in self._waiting.pop(key) if not settled.cancelled()]:
            _settle([request for request, _ in batch])
        for _, settled in batch:
            settled.set_result(None)


def _settle(requests: list[Request]) -> None:
    """Give each request its outcome: an answer, or the error that it would have met alone."""
    try:
        counts = _decide(requests)
    except Exception as error:
        if len(requests) == 1:
            requests[0].outcome = error
        else:
            for request in requests:
                _settle([request])
    else:
        requests[0].named.count(*counts)


def _decide(requests: Sequence[Request]) -> tuple[Floats, Step, int, float, Followed | None]:
    """Answer the requests in one pass, on any thread. Returns the arguments of `NamedModel.count`."""
    first = requests[0]
    rows = first.observations if len(requests) == 1 else np.concatenate([each.observations for each in requests])
    followed = None
    if first.lanes:
        lanes = first.lanes if len(requests) == 1 else [lane for each in requests for lane in each.lanes]
        if (shadow := first.named.shadow) and shadow.has_history:
            followed = Followed(first.model.memory_layout, lanes, [lane.memory for lane in lanes])
        step, new_alarms = first.model.step(rows, lanes)
    else:
        step, new_alarms = first.model.decide(rows), 0
    batch, start = Batch(step, first.model.version), 0
    for request in requests:
        count = len(request.observations)
        request.outcome = Answer(batch, start, count, request.has_row_axis, request.lanes)
        start += count
    return rows, step, new_alarms, time.perf_counter() - first.started, followed
