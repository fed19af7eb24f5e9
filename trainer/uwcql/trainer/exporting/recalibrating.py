"""`calibrate`: a copy of a policy file, calibrated anew on healthy episodes from where it is deployed."""

import logging
from pathlib import Path

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving import LocalPolicy
from uwcql.support import defaults
from uwcql.support.atomic_files import check_suffix, staged
from uwcql.trainer.data.columns import Columns
from uwcql.trainer.data.holding_out import choose_steps, chosen_lengths, stretches_needed
from uwcql.trainer.data.loading import load_for_policy
from uwcql.trainer.data.readers.recordings import RecordedSteps, is_recording, recorded_files, recorded_length
from uwcql.trainer.data.steps import DatasetSteps, Steps
from uwcql.trainer.exporting.policy_graph import calibrated
from uwcql.trainer.exporting.writing import keep_aside

logger = logging.getLogger(__name__)

# The most steps to calibrate on. More would change little, and take long.
MAX_STEPS = 500_000
FALSE_ALARMS = "If those were false alarms, on a healthy plant and with no fallback action, pass --include-alarms."


def calibrate(
    policy: str | Path,
    dataset: str | Path,
    out: str | Path | None = None,
    columns: Columns | None = None,
    include_alarms: bool = False,
) -> Path:
    """Write a copy of `policy` that is calibrated on `dataset`, and return its path. Actions do not change.

    `dataset` is what `serve --record` saved, or anything that `train` reads.
    Recordings in which the alarm was on count as healthy only with `include_alarms`.
    """
    policy = Path(policy)
    out = check_suffix(Path(out or policy.with_name(f"{policy.stem}{defaults.CALIBRATED_SUFFIX}.onnx")), ".onnx")
    card = LocalPolicy(policy).card
    if out.exists() and out.samefile(policy):
        raise UwcqlError(f"{out} is the policy itself, and its calibration would be lost. Choose another --out.")
    original = policy.read_bytes()
    steps = _healthy_steps(dataset, card, columns, include_alarms)
    with staged(out) as path:
        description = f"episodes of {steps.name}, given to `uwcql calibrate`"
        path.write_bytes(content := calibrated(original, policy, steps, description, path.parent))
        LocalPolicy(path)
        keep_aside(out, content)
    return out


def _healthy_steps(dataset: str | Path, card: ModelCard, columns: Columns | None, include_alarms: bool) -> Steps:
    source = Path(dataset).expanduser()
    if source.is_dir() and not any(source.iterdir()):
        raise UwcqlError(f"{source} is empty. A recorded episode is saved when it ends.")
    folder, files = (source.parent, [source.name]) if is_recording(source) else (source, recorded_files(source))
    if not files:
        if nested := next(source.glob("*/*.npz"), None):
            raise UwcqlError(f"{source} has a folder for each model. Name one, such as {nested.parent}.")
        episodes = load_for_policy(dataset, card, columns, needs_rewards=False)
        chosen = choose_steps(episodes, MAX_STEPS, stretches_needed(episodes, MAX_STEPS), seed=0)
        return DatasetSteps(episodes, card.history, chosen)
    files = files if include_alarms else _without_alarms(files, source)
    lengths = np.array([recorded_length(folder / file) for file in files])
    return RecordedSteps(source.resolve().name, folder, files, chosen_lengths(lengths, MAX_STEPS, seed=0), card)


def _without_alarms(files: list[str], source: Path) -> list[str]:
    quiet = [file for file in files if not file.endswith(defaults.ALARM_RECORDING)]
    if not quiet:
        raise UwcqlError(
            f"The alarm was on in every episode of {source}, and calibrating on a fault would hide it. {FALSE_ALARMS}"
        )
    if skipped := len(files) - len(quiet):
        logger.warning("Skipping %d of %d recordings, in which the alarm was on. %s", skipped, len(files), FALSE_ALARMS)
    return quiet
