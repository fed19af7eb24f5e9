"""The addresses that a server's listeners bind to."""

import socket

from uwcql.protos.errors import UwcqlError


def resolve(host: str) -> str:
    """One IP address for `host`, IPv4 first. Given `localhost`, gRPC would settle for ::1 when 127.0.0.1 is busy."""
    try:
        return str(min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise UwcqlError(f"Cannot listen on the host {host!r}: {error}") from None


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
