"""Following a policy file as it is replaced."""

import logging
import time
import weakref
from pathlib import Path

from uwcql.protos.errors import UwcqlError
from uwcql.serving.runtime.alarm import AlarmSettings
from uwcql.serving.runtime.model import Model

logger = logging.getLogger(__name__)

# How long a version is kept after its replacement and its last stream, for an episode that has lost its connection.
VERSION_KEPT_SECONDS = 60


class ModelFile:
    """A watched policy file. `model` is its newest sound version, and older ones last while an episode uses them."""

    def __init__(self, path: Path, alarm: AlarmSettings) -> None:
        self.path, self._alarm = path, alarm
        self._seen = self._tried = self._stamp()
        self.model = Model(path, alarm)
        self.reloads = {"loaded": 0, "refused": 0}
        self._in_use = weakref.WeakValueDictionary({self.model.version: self.model})
        self._kept_until: dict[Model, float] = {}

    def version_or_newest(self, version: str) -> Model:
        return self._in_use.get(version, self.model)

    def keep_a_while(self, model: Model) -> None:
        """Keep this version loaded for `VERSION_KEPT_SECONDS` more, though nothing uses it."""
        self._kept_until[model] = time.monotonic() + VERSION_KEPT_SECONDS

    def reload_if_changed(self) -> None:
        """Load the file if it has changed, and has then stayed the same since the last call."""
        for model, until in self._kept_until.copy().items():
            if until < time.monotonic():
                del self._kept_until[model]
        before, self._seen = self._seen, self._stamp()
        if self._seen != before or self._seen == self._tried:  # still being written, or nothing new
            return
        self._tried = self._seen
        try:
            model = Model(self.path, self._alarm)
            if model.signature != self.model.signature:
                raise UwcqlError(
                    f"{self.path} has {model.signature}, and its clients expect {self.model.signature}. "
                    "To change that, restart the server."
                )
        except (UwcqlError, OSError, MemoryError) as error:
            self.reloads["refused"] += 1
            logger.error(
                "reload refused", extra={"file": str(self.path), "cause": str(error), "version": self.model.version}
            )
            return
        if self._stamp() == self._tried:  # if not, it was written to while it was being read
            self.keep_a_while(self.model)
            self.model = self._in_use.setdefault(model.version, model)
            self.reloads["loaded"] += 1
            logger.info("reloaded", extra={"file": str(self.path), "version": model.version})

    def _stamp(self) -> tuple[int, ...]:
        """A value that changes whenever the file does."""
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
