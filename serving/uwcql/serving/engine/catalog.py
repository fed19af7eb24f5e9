"""The models that a server has, by name, and the reloading of their files."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from uwcql.client.policy import Step
from uwcql.protos import limits
from uwcql.protos.errors import PolicyError, UwcqlError
from uwcql.protos.tensors import Floats
from uwcql.serving.engine.recording import Recorder
from uwcql.serving.engine.shadow import Shadow
from uwcql.serving.options import File, ServerOptions
from uwcql.serving.runtime.alarm import AlarmSettings, Fallback
from uwcql.serving.runtime.lanes import Lanes
from uwcql.serving.runtime.model import Model
from uwcql.serving.telemetry.metrics import ModelMetrics

logger = logging.getLogger(__name__)

# Files are polled, since change notices do not cross network mounts or Kubernetes' swapped links.
POLL_SECONDS = 0.1
# How long a version is kept after its replacement and its last stream, for an episode that has lost its connection.
VERSION_KEPT_SECONDS = 60


class ModelFile:
    """The newest sound version of a file. Whoever holds an older `model` keeps it."""

    def __init__(self, path: Path, alarm: AlarmSettings) -> None:
        self.path, self._alarm = path, alarm
        self._seen = self._tried = self._signature()
        self.model = Model(path, alarm)
        self.reloads = {"loaded": 0, "refused": 0}
        self._in_use = weakref.WeakValueDictionary({self.model.version: self.model})
        self._kept_until: dict[Model, float] = {}

    def version_or_newest(self, version: str) -> Model:
        return self._in_use.get(version, self.model)

    def keep_a_while(self, model: Model) -> None:
        self._kept_until[model] = time.monotonic() + VERSION_KEPT_SECONDS

    def reload_if_changed(self) -> None:
        for model, until in self._kept_until.copy().items():
            if until < time.monotonic():
                del self._kept_until[model]
        before, self._seen = self._seen, self._signature()
        if self._seen != before or self._seen == self._tried:  # still being written, or nothing new
            return
        self._tried = self._seen
        try:
            model = Model(self.path, self._alarm)
            if model.shape != self.model.shape:
                raise UwcqlError(
                    f"{self.path} has {model.shape}, and its clients expect {self.model.shape}. "
                    "To change that, restart the server."
                )
        except (UwcqlError, OSError, MemoryError) as error:
            self.reloads["refused"] += 1
            logger.error(
                "reload refused", extra={"file": str(self.path), "cause": str(error), "version": self.model.version}
            )
            return
        if self._signature() == self._tried:  # or it was written to as it was read
            self.keep_a_while(self.model)
            self.model = self._in_use.setdefault(model.version, model)
            self.reloads["loaded"] += 1
            logger.info("reloaded", extra={"file": str(self.path), "version": model.version})

    def _signature(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class NamedModel:
    """One name's file, and all that is kept about it across versions."""

    def __init__(self, name: str, file: ModelFile) -> None:
        self.name, self.file = name, file
        self.metrics = ModelMetrics(name, file.model.card)
        self.open_streams: dict[Lanes, Model] = {}
        self.recorder: Recorder | None = None
        self.shadow: Shadow | None = None
        self.shadow_file: ModelFile | None = None

    def count(self, observations: Floats, step: Step, new_alarms: int, seconds: float) -> None:
        self.metrics.count_decisions(observations, step, new_alarms, seconds)
        if self.shadow:
            self.shadow.offer(observations, step.action)


class Catalog:
    """The first model is the one that a request gets if it names none."""

    def __init__(self, policies: Sequence[File] | File, options: ServerOptions) -> None:
        self._options, paths = options, dict[str, Path]()
        for name, path in _named(policies):
            if (name := name or path.stem) in paths:
                raise UwcqlError(f"Two models are called {name!r}. Name one yourself, as NAME={path}.")
            paths[name] = path
        if not paths:
            raise UwcqlError("There is no policy file to serve.")
        fallbacks = _fallbacks_by_name(options.fallback_action, list(paths))
        self._served = {
            name: NamedModel(name, ModelFile(path, AlarmSettings(options.false_alarm_rate, fallbacks.get(name))))
            for name, path in paths.items()
        }
        self._default = next(iter(self))
        for name, path in _named(options.shadow):
            self._add_shadow(self.find(name), ModelFile(path, AlarmSettings()))

    def __iter__(self) -> Iterator[NamedModel]:
        return iter(self._served.values())

    def find(self, name: str) -> NamedModel:
        if not name:
            return self._default
        if name not in self._served:
            raise PolicyError(
                f"There is no model {name[:80]!r}. The server has {', '.join(self._served)[:1000]}.", "NOT_FOUND"
            )
        return self._served[name]

    def largest_request(self) -> int:
        """In bytes, with room for float64 and for lists of lanes. Parsing a larger one would only stall the others."""
        row = max(8 * (each.file.model.observation_size + each.file.model.action_size) + 20 for each in self)
        return min(max(limits.MAX_ROWS * row, limits.LEAST_MESSAGE_LIMIT), limits.MAX_MESSAGE_BYTES)

    def recorders(self) -> list[Recorder]:
        return [served.recorder for served in self if served.recorder]

    def start(self, stack: ExitStack) -> None:
        """Start the work that is off the hot path. Closing `stack` ends it."""
        for served in self:
            model = served.file.model
            if record := self._options.record:
                folder = Path(record, served.name) if len(self._served) > 1 else Path(record)
                served.recorder = Recorder(folder, model.shape.observations, model.action_size)
                stack.callback(served.recorder.close)
        files = [file for served in self for file in (served.file, served.shadow_file) if file]
        _repeat([file.reload_if_changed for file in files], stack)
        if shadows := [served.shadow.catch_up for served in self if served.shadow]:
            _repeat(shadows, stack)

    @staticmethod
    def _add_shadow(served: NamedModel, file: ModelFile) -> None:
        if served.shadow:
            raise UwcqlError(f"{served.name} has two shadows. Say which model each follows, as MODEL={file.path}.")
        if file.model.shape[:2] != served.file.model.shape[:2]:
            raise UwcqlError(
                f"The shadow {file.path} has {file.model.shape}, and {served.name} has {served.file.model.shape}."
            )
        served.shadow, served.shadow_file = Shadow(served.name, lambda: file.model), file


def _named(files: Sequence[File] | File) -> Iterator[tuple[str, Path]]:
    """Each is a path, or NAME=PATH. A file that exists is taken at its word, even with `=` in its name."""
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
