"""From an ONNX graph to a sealed file, which takes the place of an older one without destroying it."""

import logging
import shutil
from pathlib import Path

import onnx

from uwcql.protos.card import METADATA_KEY, card_to_json
from uwcql.protos.policy_file import BLANK_CHECKSUM, file_version, sealed
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.support.atomic_files import staged
from uwcql.trainer.graphs.composing import as_model

logger = logging.getLogger(__name__)


def file_content(graph: onnx.GraphProto, card: ModelCard, key: str = METADATA_KEY) -> bytes:
    """The bytes of an ONNX file that has `card` in its metadata, under `key`, with the checksum filled in."""
    model, card.checksum = as_model(graph), BLANK_CHECKSUM
    onnx.helper.set_model_props(model, {key: card_to_json(card)})
    return sealed(model.SerializeToString())


def keep_aside(out: Path, successor: bytes) -> None:
    """Before `successor` replaces the file `out`, copy the old file to a name with its version in it.

    The old file may be the only copy of its calibration, or of a run that is gone.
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
