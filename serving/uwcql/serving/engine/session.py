"""The way into the engine for every transport: arrays go in, and an `Answer` with their `Step` comes out."""

import logging
from collections.abc import Sequence
from typing import Self

from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import Layout
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.answer import Answer, Batch
from uwcql.serving.engine.batching import Request
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.episode import OpenEpisode
from uwcql.serving.runtime.checks import as_rows

logger = logging.getLogger(__name__)

_EXPECTS_NOTHING = Layout()


class Session:
    """One call or one episode of one client, on the engine's event loop. Use it in a `with` block.

    Arrays are float32, and are one row or a batch. `names` are those of the observations' columns, which may then come
    in any order. `expected` holds digests of the columns that the client was written for, and any other model refuses.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._named = engine.catalog.default
        self.model = self._named.file.model
        self.model_name = ""  # until `select`, so that an earlier error counts against no model
        self._is_admitted = False
        self._episode: OpenEpisode | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_admitted:
            self.engine.admission.release_episode()
        if self._episode:
            self._episode.close()

    def select(self, name: str, version: str = "") -> None:
        """Use the newest version of the model called `name`, or of the first. If `version` is given, it must be it."""
        named = self.engine.catalog.find(name)
        model = named.file.model
        if version and version != model.version:
            raise PolicyError(
                f"The version of {named.name} is {model.version}. Leave it out to get the newest.", "NOT_FOUND"
            )
        self._named, self.model, self.model_name = named, model, named.name

    async def act(
        self, observations: Floats, names: Sequence[str] = (), expected: Layout = _EXPECTS_NOTHING, alone: bool = False
    ) -> Answer:
        """Decide with no memory and no alarm. Unless `alone`, it shares a batch with the calls that come with it."""
        rows = self._as_expected(as_rows(observations, "observation", self.model.observation_size), names, expected)
        return await self.engine.batcher.answer(Request(self._named, self.model, rows, observations.ndim == 2), alone)

    async def score(
        self,
        observations: Floats,
        proposed_actions: Floats,
        names: Sequence[str] = (),
        expected: Layout = _EXPECTS_NOTHING,
    ) -> Answer:
        """Score proposed actions. The metrics leave these out, or trying odd ones would look like a policy at fault."""
        model = self.model
        rows, proposals = model.checked(observations, proposed_actions)
        rows = self._as_expected(rows, names, expected)
        step = await self.engine.admission.run(len(rows), lambda: model.decide(rows, proposals))
        return Answer(Batch(step, model.version), 0, len(rows), observations.ndim == 2)

    def admit_episode(self) -> None:
        """Take a place among the open episodes. A transport does so early, to limit the streams that send nothing."""
        if not self._is_admitted:
            self.engine.admission.admit_episode()
            self._is_admitted = True

    def open_episode(self, version: str = "", expected: Layout = _EXPECTS_NOTHING) -> OpenEpisode:
        """Start the session's one episode, on `version` if the server still has it, and otherwise on the newest."""
        assert not self._episode
        self.admit_episode()
        self._episode = OpenEpisode(self.engine, self._named, version, expected.observations)
        self.model = self._episode.model
        self.model.check_actions(expected)
        return self._episode

    def report_failure(self, error: Exception) -> PolicyError:
        """Count an error, and return what the client may be told. An unexpected error's cause goes only to the log."""
        if not isinstance(error, PolicyError):
            logger.error("request failed", exc_info=error, extra={"model": self.model_name})
            error = PolicyError("The server failed; its log has the cause.", "INTERNAL")
        self.engine.errors[self.model_name, error.code] += 1
        return error

    def _as_expected(self, rows: Floats, names: Sequence[str], expected: Layout) -> Floats:
        self.model.check_actions(expected)
        return self.model.in_own_order(rows, names, expected.observations)
