"""The bytes of a policy file: its checksum, its version, and the checks that it passes before it is run."""

import hashlib
import re

from uwcql.protos.card import ACTOR_METADATA_KEY, METADATA_KEY, card_from_json
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.memory import lack_of_memory
from uwcql.protos.onnx_outline import has_external_data, read_metadata
from uwcql.protos.policy_pb2 import ModelCard

BLANK_CHECKSUM = "0" * 64
# The dataset's checksum is a number, and a quote inside any name is escaped, so nothing else in a card looks like this.
_CHECKSUM = re.compile(rb'(?<="checksum": ")[0-9a-f]{64}(?=")')


def sealed(content: bytes) -> bytes:
    """The same file, with the checksum in its card made right."""
    return _CHECKSUM.sub(_checksum(content).encode(), content)


def file_version(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def verified_card(content: bytes, source: object) -> ModelCard:
    """Raises unless `content` is a whole policy file, as it was written. The first release wrote no checksum."""
    try:
        metadata, is_split = read_metadata(memoryview(content)), has_external_data(memoryview(content))
    except ValueError as error:
        raise not_onnx(source, error) from error
    if is_split:
        raise UwcqlError(
            f"{source} keeps tensors in another file (ONNX external data), and a policy must be whole in one. "
            "Use the file that `uwcql export` wrote."
        )
    if ACTOR_METADATA_KEY in metadata:
        raise UwcqlError(
            f"{source} is an actor alone, for other runtimes: it has no uncertainty and no alarm. "
            "Export its run without --actor-only."
        )
    if METADATA_KEY not in metadata:
        raise UwcqlError(f"{source} has no uwcql model card. Use a file that `uwcql export` wrote.")
    card = card_from_json(metadata[METADATA_KEY], source)
    if card.checksum and card.checksum != _checksum(content):
        raise UwcqlError(
            f"{source} is damaged, or was changed after it was written: it does not match its checksum. "
            "Copy or export it again."
        )
    return card


def not_onnx(source: object, error: Exception) -> UwcqlError:
    """For the error of whatever tried to parse it, unless that was no fault of the file's."""
    if lack_of_memory(error):
        return UwcqlError(f"There is not enough memory to load {source}.")
    return UwcqlError(f"{source} is damaged or is not an ONNX file: {first_line(error)}")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(_CHECKSUM.sub(BLANK_CHECKSUM.encode(), content)).hexdigest()
