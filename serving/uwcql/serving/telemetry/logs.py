"""The server's log: one JSON object a line."""

import json
import logging
import traceback
from datetime import UTC, datetime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message"}


class JsonFormatter(logging.Formatter):
    """Writes a record's message as `event`, and each of its `extra` values as a field."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry: dict[str, object] = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        entry |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info and (error := record.exc_info[1]):  # without its text, which could quote a request
            frames = traceback.extract_tb(error.__traceback__)
            entry |= {"exception": type(error).__name__, "stack": [f"{f.filename}:{f.lineno} {f.name}" for f in frames]}
        return json.dumps(entry, default=str)


def log_as_json() -> None:
    """Switch the root logger's handlers to JSON."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(JsonFormatter())
