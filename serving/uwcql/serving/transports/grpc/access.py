"""Who may reach the server: where it listens, TLS, and the bearer token."""

import hmac
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from uwcql.client.credentials import checked_token, read_pem
from uwcql.protos.errors import PolicyError, UwcqlError
from uwcql.serving.addresses import host_and_port, resolve
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.session import Session
from uwcql.serving.options import ServerOptions
from uwcql.serving.transports.grpc.handlers import Context, stream_handler
from uwcql.serving.transports.grpc.open_inference import HEALTH_METHODS

UNIX = "unix:"


def listen(server: grpc.aio.Server, options: ServerOptions) -> str:
    """Bind the server's main port, unless that would expose it unprotected. Returns the address for clients."""
    if options.host.startswith(UNIX):
        _check_unused(Path(options.host.removeprefix(UNIX)))
        bind(server, options.host, "--host", _credentials(options))
        return options.host
    host = resolve(options.host)
    if not (ipaddress.ip_address(host).is_loopback or options.tls_cert or options.token or options.insecure):
        raise UwcqlError(
            f"Anyone who can reach {options.host} could use the server. "
            "Set --tls-cert and --tls-key or a token, or pass --insecure if you trust that network."
        )
    return host_and_port(host, bind(server, host_and_port(host, options.port), "--port", _credentials(options)))


def bind(server: grpc.aio.Server, address: str, option: str, credentials: grpc.ServerCredentials | None = None) -> int:
    """Returns the port that was bound. A failure tells the user to change `option`."""
    try:
        return server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise UwcqlError(
            f"Cannot listen on {address}: the port is in use, or the address is not this machine's. "
            f"Stop the other server, or choose another {option}."
        ) from None


def _check_unused(path: Path) -> None:
    """Refuse a Unix socket that another server listens on, which gRPC would silently take over."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise UwcqlError(f"Another server is listening on {path}. Stop it, or choose another --host.")


def _credentials(options: ServerOptions) -> grpc.ServerCredentials | None:
    if not (options.tls_cert and options.tls_key):
        return None
    import ssl  # too slow to import for those who use none

    pair = read_pem(options.tls_key), read_pem(options.tls_cert)
    client_ca = read_pem(options.client_ca) if options.client_ca else None
    try:  # gRPC would report these as a busy port
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.client_ca:
            trial.load_verify_locations(options.client_ca)
    except ssl.SSLError as error:
        raise UwcqlError(
            f"A TLS file is damaged or encrypted, or the key is not the certificate's ({error.reason})."
        ) from None
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=bool(client_ca))


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a request without `authorization: Bearer TOKEN`, unless it only asks about health."""

    def __init__(self, token: str, engine: Engine) -> None:
        self._token, self._refusal = checked_token(token).encode(), stream_handler(engine, _refuse)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method = handler_call_details.method
        scheme, _, token = str(dict(handler_call_details.invocation_metadata).get("authorization", "")).partition(" ")
        is_allowed = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(errors="replace"), self._token)
        if is_allowed or method.startswith("/grpc.health.v1.Health/") or method in HEALTH_METHODS:
            return await continuation(handler_call_details)
        return self._refusal


async def _refuse(_session: Session, _context: Context) -> None:
    raise PolicyError("The server needs a bearer token, and got none or a wrong one.", "UNAUTHENTICATED")
