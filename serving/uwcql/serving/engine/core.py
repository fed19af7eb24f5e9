"""The state that all of a server's sessions share, whichever transport they came by."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from uwcql.serving.engine.admission import Admission
from uwcql.serving.engine.batching import Batcher
from uwcql.serving.engine.catalog import Catalog

# Threads for large requests: enough that a few huge ones leave some for the merely large.
WORKERS = 8


class Engine:
    """A server without its transports. Leaving its `with` block waits for the large requests that are under way."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._workers = ThreadPoolExecutor(WORKERS, "uwcql-worker")
        self.admission = Admission(self._workers)
        self.batcher = Batcher(self.admission)
        self.errors: Counter[tuple[str, str]] = Counter()  # by model name and error code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown()
