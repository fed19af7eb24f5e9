"""The floor: a grpcio server that sends back what it gets. `python echo_server.py PORT`"""

import sys

import grpc
import uvloop


async def stream(_, context):
    while isinstance(message := await context.read(), bytes):
        await context.write(message)


async def call(message, _):
    return message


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
