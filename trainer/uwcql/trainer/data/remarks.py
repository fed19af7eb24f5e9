"""What is said while several files are read: once, with the files that it is about."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from uwcql.trainer.data.wording import first_few

logger = logging.getLogger(__name__)


def with_their_files[Remark](by_file: Mapping[str, Iterable[Remark]]) -> Iterator[tuple[str, Remark]]:
    """Each distinct remark, after words for the files that it was made of."""
    files: defaultdict[Remark, list[str]] = defaultdict(list)
    for name, remarks in by_file.items():
        for remark in dict.fromkeys(remarks):
            files[remark].append(name)
    for remark, names in files.items():
        yield "In each dataset" if len(names) == len(by_file) > 1 else f"In {first_few(names, ', ')}", remark


class Remarks(logging.Handler):
    """Holds back what the readers log."""

    def __init__(self) -> None:
        super().__init__()
        self._by_file: dict[str, list[tuple[int, str]]] = {}
        self._current: list[tuple[int, str]] = []

    @contextmanager
    def about(self, name: str) -> Iterator[None]:
        self._current = self._by_file.setdefault(name, [])
        readers = logging.getLogger(__package__)
        readers.addHandler(self)
        readers.propagate = False
        try:
            yield
        finally:
            readers.propagate = True
            readers.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._current.append((record.levelno, record.getMessage()))

    def tell(self) -> None:
        for files, (level, message) in with_their_files(self._by_file):
            logger.log(level, "%s: %s", files, message)
