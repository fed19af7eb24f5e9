"""gRPC method handlers that give each request a session, and turn its errors into statuses."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.session import Session
from uwcql.serving.transports.messages.calls import Call

Context = grpc.aio.ServicerContext[bytes, bytes]
type Handler = "grpc.RpcMethodHandler[Any, Any]"


def call_handler(engine: Engine, call: Call) -> Handler:
    """A handler for a method that takes one request and gives one reply."""
    return grpc.unary_unary_rpc_method_handler(_in_session(engine, lambda session, message, _: call(session, message)))


def stream_handler(engine: Engine, run: Callable[[Session, Context], Awaitable[None]]) -> Handler:
    """A handler for a method that reads and writes its stream through the context."""
    return grpc.stream_stream_rpc_method_handler(_in_session(engine, lambda session, _, context: run(session, context)))


def _in_session(
    engine: Engine, method: Callable[[Session, Any, Context], Awaitable[bytes | None]]
) -> Callable[[Any, Context], Awaitable[bytes | None]]:
    async def handle(request: Any, context: Context) -> bytes | None:
        session = Session(engine)
        try:
            with session:
                return await method(session, request, context)
        except grpc.aio.BaseError:
            return None  # the client left while its reply was being written
        except Exception as error:
            failure = session.report_failure(error)
        return await context.abort(grpc.StatusCode[failure.code], str(failure))

    return handle
