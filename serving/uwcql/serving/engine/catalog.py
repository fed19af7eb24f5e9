"""The models that a server has, by name, and the background work that goes with them."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from uwcql.client.policy import Step
from uwcql.protos import limits
from uwcql.protos.errors import PolicyError, UwcqlError
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.recording import Recorder
from uwcql.serving.engine.reloading import ModelFile
from uwcql.serving.engine.shadow import Followed, Shadow
from uwcql.serving.options import File, ServerOptions
from uwcql.serving.runtime.alarm import AlarmSettings, Fallback
from uwcql.serving.runtime.lanes import Lanes
from uwcql.serving.runtime.model import Model
from uwcql.serving.telemetry.metrics import ModelMetrics

logger = logging.getLogger(__name__)

# Files are polled, since change notices do not cross network mounts or Kubernetes' swapped links.
POLL_SECONDS = 0.1


class NamedModel:
    """What the server has under one model name: its file, and the metrics, recorder and shadow of all its versions."""

    def __init__(self, name: str, file: ModelFile) -> None:
        self.name, self.file = name, file
        self.metrics = ModelMetrics(name, file.model.card)
        self.open_episodes: dict[Lanes, Model] = {}  # the lanes of each, and the version that it runs
        self.recorder: Recorder | None = None
        self.shadow: Shadow | None = None

    def files_by_role(self) -> dict[str, ModelFile]:
        return {"served": self.file} | ({"shadow": self.shadow.file} if self.shadow else {})

    def count(
        self, observations: Floats, step: Step, new_alarms: int, seconds: float, followed: Followed | None
    ) -> None:
        """Tell the metrics and the shadow of decisions that were served."""
        self.metrics.count_decisions(observations, step, new_alarms, seconds)
        if self.shadow:
            self.shadow.offer(observations, step.action, followed)


class Catalog:
    """All of a server's models. A request that names none gets the first, `default`."""

    def __init__(self, policies: Sequence[File] | File, options: ServerOptions) -> None:
        self._options, paths = options, dict[str, Path]()
        for name, path in _names_and_paths(policies):
            if (name := name or path.stem) in paths:
                raise UwcqlError(f"Two models are called {name!r}. Name one yourself, as NAME={path}.")
            paths[name] = path
        if not paths:
            raise UwcqlError("There is no policy file to serve.")
        fallbacks = _fallbacks_by_name(options.fallback_action, list(paths))
        self._models = {
            name: NamedModel(name, ModelFile(path, AlarmSettings(options.false_alarm_rate, fallbacks.get(name))))
            for name, path in paths.items()
        }
        self.default = next(iter(self))
        for name, path in _names_and_paths(options.shadow):
            self._add_shadow(self.find(name), ModelFile(path, AlarmSettings()))

    def __iter__(self) -> Iterator[NamedModel]:
        return iter(self._models.values())

    def find(self, name: str) -> NamedModel:
        if not name:
            return self.default
        if name not in self._models:
            raise PolicyError(
                f"There is no model {name[:80]!r}. The server has {', '.join(self._models)[:1000]}.", "NOT_FOUND"
            )
        return self._models[name]

    def largest_request(self) -> int:
        """The most bytes that a sound request can take, with room for float64 and for lists of lanes.

        Transports refuse a larger one unread, since parsing it would only stall the others.
        """
        row = max(8 * (each.file.model.observation_size + each.file.model.action_size) + 20 for each in self)
        return min(max(limits.MAX_ROWS * row, limits.LEAST_MESSAGE_LIMIT), limits.MAX_MESSAGE_BYTES)

    def recorders(self) -> list[Recorder]:
        return [named.recorder for named in self if named.recorder]

    def start(self, stack: ExitStack) -> None:
        """Start the work that is off the hot path. Closing `stack` ends it."""
        for named in self:
            model = named.file.model
            if record := self._options.record:
                folder = Path(record, named.name) if len(self._models) > 1 else Path(record)
                named.recorder = Recorder(folder, model.signature.observations, model.memory_layout)
                stack.callback(named.recorder.close)
        _repeat([file.reload_if_changed for named in self for file in named.files_by_role().values()], stack)
        if shadows := [named.shadow.catch_up for named in self if named.shadow]:
            _repeat(shadows, stack)

    @staticmethod
    def _add_shadow(named: NamedModel, file: ModelFile) -> None:
        if named.shadow:
            raise UwcqlError(f"{named.name} has two shadows. Say which model each follows, as MODEL={file.path}.")
        own, followed = file.model.signature, named.file.model.signature
        if (own.observations, own.actions) != (followed.observations, followed.actions):
            raise UwcqlError(f"The shadow {file.path} has {own}, and {named.name} has {followed}.")
        named.shadow = Shadow(named.name, file)


def _names_and_paths(files: Sequence[File] | File) -> Iterator[tuple[str, Path]]:
    """Split each NAME=PATH. A bare path gets the name "", and so does an existing file with `=` in its name."""
    for file in [files] if isinstance(files, str | Path) else files:
        name, equals, path = str(file).partition("=")
        yield (name, Path(path)) if equals and "/" not in name and not Path(file).exists() else ("", Path(file))


def _fallbacks_by_name(given: Mapping[str, Fallback] | Fallback | None, names: list[str]) -> Mapping[str, Fallback]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if len(names) > 1:  # an action that stops one plant may be full power for another
            raise UwcqlError(
                f"With several models, a fallback action must name its own, as in --fallback-action {names[0]}=X,Y."
            )
        return {names[0]: given}
    if unknown := given.keys() - names:
        raise UwcqlError(f"A fallback action is for {min(unknown)!r}, but the models are {', '.join(names)}.")
    return given


def _repeat(tasks: Sequence[Callable[[], None]], stack: ExitStack) -> None:
    """Run `tasks` every `POLL_SECONDS` on a new thread, until `stack` closes."""
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(POLL_SECONDS):
            for task in tasks:
                try:
                    task()
                except Exception:
                    logger.exception("background work failed")

    thread = threading.Thread(target=run, name="uwcql-background", daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop.set)
