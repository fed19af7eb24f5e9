"""The methods of `uwcql.v1.PolicyService` that take one request and give one reply."""

from collections.abc import Awaitable, Callable

from uwcql.protos import policy_pb2
from uwcql.protos.packed_pb2 import PackedRequest
from uwcql.protos.tensors import read_tensor
from uwcql.serving.engine.answer import Answer
from uwcql.serving.engine.session import Session
from uwcql.serving.transports.messages.coding import encode_answer, encode_layout, parse, parse_packed

# From a new session and a request, to the reply.
Call = Callable[[Session, bytes], Awaitable[bytes]]


async def act(session: Session, message: bytes) -> bytes:
    request = parse_packed(message, policy_pb2.ActRequest)
    session.select(request.model)
    observations = read_tensor(request.observation, "observation")
    return _reply(session, request, await session.act(observations, request.observation_names, request.expected))


async def score(session: Session, message: bytes) -> bytes:
    request = parse_packed(message, policy_pb2.ScoreRequest)
    session.select(request.model)
    observations = read_tensor(request.observation, "observation")
    proposals = read_tensor(request.proposed_action, "proposed action")
    answer = await session.score(observations, proposals, request.observation_names, request.expected)
    return _reply(session, request, answer)


async def model_info(session: Session, message: bytes) -> bytes:
    session.select(parse(message, policy_pb2.GetModelInfoRequest).model)
    model, names = session.model, [named.name for named in session.engine.catalog]
    info = policy_pb2.GetModelInfoResponse(name=session.model_name, card=model.card, version=model.version, names=names)
    return info.SerializeToString()


CALLS: dict[str, Call] = {"Act": act, "Score": score, "GetModelInfo": model_info}


def _reply(session: Session, request: PackedRequest, answer: Answer) -> bytes:
    """The encoded answer, with the model's layout if the client checks layouts and does not know this one yet."""
    if request.HasField("expected") and not request.expected.observations:
        return encode_answer(answer) + encode_layout(session.model)
    return encode_answer(answer)
