"""The bytes of a policy file: its checksum, its version, and the checks that it passes before it is run."""

import hashlib
import re

from google.protobuf.message import DecodeError, Message

from uwcql.protos.card import ACTOR_METADATA_KEY, METADATA_KEY, card_from_json
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.onnx_outline_pb2 import OnnxModel, OnnxTensor
from uwcql.protos.policy_pb2 import ModelCard

BLANK_CHECKSUM = "0" * 64
# Finds the file's checksum in its card. Nothing else matches: the dataset's is a number, and names escape their quotes.
_CHECKSUM = re.compile(rb'(?<="checksum": ")[0-9a-f]{64}(?=")')


def sealed(content: bytes) -> bytes:
    """The same file, with the checksum in its card made right."""
    return _CHECKSUM.sub(_checksum(content).encode(), content)


def file_version(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def verified_card(content: bytes, source: object) -> ModelCard:
    """The card of a policy file. Raises unless `content` is whole, and as it was written.

    A file of the first release has no checksum, and passes without one.
    """
    try:
        model = OnnxModel.FromString(content)
    except DecodeError as error:
        raise not_onnx(source, error) from error
    if not model.HasField("graph"):
        raise not_onnx(source, ValueError("it has no graph."))
    metadata = {entry.key: entry.value for entry in model.metadata}
    if has_external_data(model):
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


def has_external_data(part: Message) -> bool:
    """Whether any tensor in this part of an `OnnxModel` has its values in another file."""
    if isinstance(part, OnnxTensor):
        return bool(part.external_data or part.data_location)
    return any(
        has_external_data(inner)
        for field, value in part.ListFields()
        if field.message_type
        for inner in (value if field.is_repeated else [value])
    )


def not_onnx(source: object, error: Exception) -> UwcqlError:
    return UwcqlError(f"{source} is damaged or is not an ONNX file: {first_line(error)}")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(_CHECKSUM.sub(BLANK_CHECKSUM.encode(), content)).hexdigest()
