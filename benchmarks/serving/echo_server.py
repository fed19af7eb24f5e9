"""The floor: a grpcio server that sends back what it gets.

python echo_server.py PORT [ROW_SIZE]

With a row size, it first runs the model on the message, to show what the model costs inside a server.
"""

import sys

import grpc
import uvloop

if row_size := sys.argv[2:] and int(sys.argv[2]):
    from peer_session import decide, np


def answer(message):
    if row_size:
        decide(np.frombuffer(message, np.float32).reshape(-1, row_size))
    return message


async def stream(_, context):
    while isinstance(message := await context.read(), bytes):
        await context.write(answer(message))


async def call(message, _):
    return answer(message)


async def main(port):
    methods = {
        "Stream": grpc.stream_stream_rpc_method_handler(stream),
        "Call": grpc.unary_unary_rpc_method_handler(call),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


uvloop.run(main(sys.argv[1]))
