"""Parsing requests and encoding replies.

Protobuf reads messages that are written end to end as one, so a reply's optional parts are appended to it as bytes.
"""

from collections.abc import Sequence
from functools import lru_cache

from google.protobuf.message import DecodeError, Message

from uwcql.client.wire import Replies
from uwcql.protos.errors import PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.serving.engine.answer import Answer, Batch
from uwcql.serving.runtime.model import Model


def parse[Parsed: Message](message: bytes, message_type: type[Parsed]) -> Parsed:
    """Transports hand over raw bytes, so that a message which does not parse is refused like any other bad input."""
    try:
        return message_type.FromString(message)
    except DecodeError:
        raise PolicyError("The request is not a valid message for this method.") from None


def parse_packed(message: bytes, public_type: type[Message]) -> PackedRequest:
    """A request of `public_type` in its packed form, whose arrays are read with one copy."""
    request = parse(message, PackedRequest)
    if request.observation.values:
        return request
    # Protobuf also lets a sender write floats one by one. Writing the message anew packs them.
    return parse(parse(message, public_type).SerializeToString(), PackedRequest)


def encode_answer(answer: Answer, lane_ids: Sequence[int] = (), memories: Sequence[bytes] = ()) -> bytes:
    return _replies_to(answer.batch).encode(answer.start, answer.rows, answer.has_row_axis, lane_ids, memories)


def encode_layout(model: Model) -> bytes:
    """The part of a reply that gives the digests of the model's columns."""
    return PackedResponse(layout=model.digests).SerializeToString()


@lru_cache(maxsize=1)  # a batch's requests are answered one after another, so each batch is turned into bytes once
def _replies_to(batch: Batch) -> Replies:
    return Replies(batch.step, batch.model_version)
