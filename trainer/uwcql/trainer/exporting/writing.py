"""From an ONNX model to a sealed file, which takes the place of an older one without destroying it."""

import logging
import shutil
from pathlib import Path

import onnx

from uwcql.protos.card import METADATA_KEY, card_to_json
from uwcql.protos.policy_file import BLANK_CHECKSUM, file_version, sealed
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.support.atomic_files import staged

logger = logging.getLogger(__name__)

# The oldest that has our opset. A runtime refuses a newer one than it knows, even if nothing new is used.
IR_VERSION = 9


def file_content(model: onnx.ModelProto, card: ModelCard, key: str = METADATA_KEY) -> bytes:
    """Puts `card` into `model`, under `key`."""
    model.ir_version, card.checksum = IR_VERSION, BLANK_CHECKSUM
    onnx.helper.set_model_props(model, {key: card_to_json(card)})
    return sealed(model.SerializeToString())


def keep_aside(out: Path, successor: bytes) -> None:
    """Copy what is at `out`, which may be the only copy of its calibration or of a run that is gone.

    It is copied and not moved, so that a server that watches `out` never finds it missing.
    """
    if out.is_symlink():
        logger.warning("%s was a link to %s, which is left as it is.", out, out.readlink())
    elif out.is_file() and (content := out.read_bytes()) != successor:
        kept = out.with_stem(f"{out.stem}-{file_version(content)}")
        keep_aside(kept, content)
        with staged(kept) as path:
            shutil.copy2(out, path)
        logger.warning("The earlier %s is kept as %s", out, kept)
