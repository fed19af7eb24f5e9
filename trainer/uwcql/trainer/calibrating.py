"""`calibrate`: a copy of a policy file, calibrated anew on healthy episodes from where it is deployed."""

from pathlib import Path

import onnx

from uwcql.protos import defaults
from uwcql.protos.errors import UwcqlError
from uwcql.protos.files import check_suffix, staged
from uwcql.serving import LocalPolicy
from uwcql.trainer.data.columns import Columns
from uwcql.trainer.data.loading import load_for_policy
from uwcql.trainer.data.recordings import read_recordings, recorded_files
from uwcql.trainer.detector.calibration import calibrate_model
from uwcql.trainer.detector.healthy import choose_episodes

# More would change little, and take long.
MAX_STEPS = 500_000


def calibrate(
    policy: str | Path, dataset: str | Path, out: str | Path | None = None, columns: Columns | None = None
) -> Path:
    """`dataset` is a folder that `serve --record` filled, or anything that `train` reads. Actions do not change."""
    policy, source = Path(policy), Path(dataset)
    out = check_suffix(Path(out or policy.with_name(f"{policy.stem}{defaults.CALIBRATED_SUFFIX}.onnx")), ".onnx")
    card = LocalPolicy(policy).card
    if out.exists() and out.samefile(policy):
        raise UwcqlError(f"{out} is the policy itself, and its calibration would be lost. Choose another --out.")
    if source.is_dir() and not any(source.iterdir()):
        raise UwcqlError(f"{source} is empty. A recorded episode is saved when it ends.")
    if not recorded_files(source) and (nested := next(source.glob("*/*.npz"), None)):
        raise UwcqlError(f"{source} has a folder for each model. Name one, such as {nested.parent}.")
    episodes = read_recordings(source, card) if recorded_files(source) else load_for_policy(dataset, card, columns)
    if len(episodes.rewards) > MAX_STEPS:
        episodes = episodes.select(choose_episodes(episodes, MAX_STEPS, seed=0))
    model = onnx.load(policy, load_external_data=False)
    calibrate_model(model, episodes, f"episodes of {episodes.name}, given to `uwcql calibrate`")
    with staged(out) as path:
        path.write_bytes(model.SerializeToString())
        LocalPolicy(path)
    return out
