"""`uwcql.v1.PolicyService` over gRPC."""

import grpc

from uwcql.client.protocol import SERVICE
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.session import Session
from uwcql.serving.transports.grpc.handlers import Context, call_handler, stream_handler
from uwcql.serving.transports.messages.calls import CALLS
from uwcql.serving.transports.messages.stream import EpisodeStream


def policy_service(engine: Engine) -> grpc.GenericRpcHandler:
    methods = {name: call_handler(engine, call) for name, call in CALLS.items()}
    methods["Episode"] = stream_handler(engine, _episode)
    return grpc.method_handlers_generic_handler(SERVICE, methods)


async def _episode(session: Session, context: Context) -> None:
    answer, read, write = EpisodeStream(session).answer, context.read, context.write
    while isinstance(message := await read(), bytes):
        if (reply := await answer(message)) is not None:
            await write(reply)
