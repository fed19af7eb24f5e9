"""The copy of its latest policy file that a run keeps, so that `report` need not export it again."""

import hashlib
from contextlib import suppress
from importlib.metadata import version

from uwcql.trainer.runs.folder import CARD, CHECKPOINT, CONFIG, RunFolder

PATTERN = ".export-*.onnx"


def export_name(run: RunFolder) -> str:
    """The copy's name. It changes with all that an export is made from, so an outdated copy is never found."""
    digest = hashlib.sha256(version("uwcql").encode())
    for name in (CONFIG, CARD, CHECKPOINT):
        digest.update((run.path / name).read_bytes())
    return PATTERN.replace("*", digest.hexdigest()[:16])


def keep_export(run: RunFolder, name: str, content: bytes) -> None:
    """Write the copy in place of any earlier one, if the run's folder allows."""
    with suppress(OSError):
        for earlier in run.path.glob(PATTERN):
            earlier.unlink()
    run.keep_if_possible(name, content)
