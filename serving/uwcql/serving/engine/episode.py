"""One client's episode in the engine: its model version, its lanes, and its steps."""

from collections.abc import Iterable, Sequence

from uwcql.protos.tensors import Floats
from uwcql.serving.engine.answer import Answer
from uwcql.serving.engine.batching import Request
from uwcql.serving.engine.catalog import NamedModel
from uwcql.serving.engine.core import Engine
from uwcql.serving.runtime.lanes import Lanes, SavedLane


class OpenEpisode:
    """It keeps one version of its model to its end, and takes one step at a time. Its `Session` opens and closes it."""

    def __init__(self, engine: Engine, named: NamedModel, version: str, observations_digest: int) -> None:
        self._admission, self._batcher, self._named = engine.admission, engine.batcher, named
        self.model = model = named.file.version_or_newest(version)
        self._is_version_asked_for = version == model.version
        self._observations_digest = observations_digest
        start_recording = named.recorder.start if named.recorder else lambda: None
        self._lanes = Lanes(model.memory_layout, start_recording, engine.admission.count_lanes)
        named.open_episodes[self._lanes] = model

    def resume(self, saved_lanes: Sequence[SavedLane]) -> None:
        """Go on with the lanes of an earlier episode. If its version is gone, they keep only their alarms."""
        lanes = self._lanes.find_or_start([saved.id for saved in saved_lanes])
        for lane, saved in zip(lanes, saved_lanes, strict=True):
            self.model.restore(lane, saved, self._is_version_asked_for)

    async def step(
        self,
        observations: Floats,
        lane_ids: Sequence[int] = (),
        applied_actions: Floats | None = None,
        names: Sequence[str] = (),
    ) -> Answer:
        """Decide the next step for one row or a batch. A refused step is no part of any lane.

        Without `lane_ids`, row i is lane i. `applied_actions` are what led to these observations, if not the actions
        that were served. `names` are those of the observations' columns, which may then come in any order.
        """
        model = self.model
        rows = self._lanes.checked_rows(observations, model.observation_size, lane_ids)
        rows = model.in_own_order(rows, names, self._observations_digest)
        lanes = self._lanes.for_step(lane_ids, rows, applied_actions, model.action_size)
        request = Request(self._named, model, rows, observations.ndim == 2, lanes)
        return await self._batcher.answer(request, alone=self._admission.open_episodes == 1)

    def end_lanes(self, ids: Iterable[int] | None) -> None:
        """End these lanes, or all if `ids` is None. A later row with one of their ids starts a new lane."""
        self._lanes.end(ids)

    def clear_alarms(self, ids: Iterable[int] | None) -> None:
        """Turn off the alarms of these lanes, or of all if `ids` is None, and drop their evidence."""
        self._lanes.clear(ids)

    def memory_bytes(self) -> int:
        """The size of all its lanes' memories together."""
        return len(self._lanes) * self.model.memory_layout.size_bytes

    def close(self) -> None:
        self._lanes.end(None)
        del self._named.open_episodes[self._lanes]
        self._named.file.keep_a_while(self.model)
