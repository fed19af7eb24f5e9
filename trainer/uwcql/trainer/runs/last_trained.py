"""A note in ./runs of the run that was last trained from the working folder, since `--out` may put one anywhere."""

import json
import logging
import time
from pathlib import Path

from uwcql.support import defaults
from uwcql.support.atomic_files import staged

logger = logging.getLogger(__name__)

NOTE = Path(defaults.RUNS_FOLDER, ".last-trained.json")


def note_trained(run: Path) -> None:
    if is_of_a_sweep(run):
        return
    try:
        with staged(NOTE) as path:
            path.write_text(json.dumps({"run": str(run), "time": time.time()}), encoding="utf-8")
    except OSError as error:  # the working folder may be read-only, which is no reason to stop training
        logger.warning("Cannot write %s (%s), so name %s to export or resume it.", NOTE, error.strerror, run)


def last_trained() -> dict[Path, float]:
    """The noted run with the time at which it was trained, or an empty dict."""
    try:
        note = json.loads(NOTE.read_bytes())
        return {Path(note["run"]): float(note["time"])}
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError:
        return {}


def is_of_a_sweep(run: Path) -> bool:
    """Whether a sweep trained this run. A sweep's runs come in no set order, so none counts as the newest run."""
    return any(
        folder.name == defaults.RUNS_FOLDER and folder.with_name(defaults.SWEEP_MARKER).exists()
        for folder in run.resolve().parents
    )
