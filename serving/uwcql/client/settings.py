"""The settings that both clients take, and their checks."""

import os
from pathlib import Path
from typing import Any, Self

import grpc

from uwcql.client.credentials import checked_token, read_pem
from uwcql.client.endpoint import Endpoint
from uwcql.client.protocol import VARIABLES
from uwcql.protos.errors import PolicyError
from uwcql.support import defaults

MAX_TIMEOUT_SECONDS = 86_400


def _endpoint_field(name: str) -> Any:
    """An attribute of a client that is kept in its endpoint, where its episodes see a change too."""
    return property(
        lambda client: getattr(client._endpoint, name), lambda client, value: setattr(client._endpoint, name, value)
    )


class ClientSettings:
    """The constructor of both clients. It connects to nothing yet.

    `model` picks one of the server's models. `server_ca`, `certificate` and `key` are PEM files, and any of them turns
    TLS on, as does `tls` alone.
    """

    address: str = _endpoint_field("address")
    timeout: float = _endpoint_field("timeout")
    model: str = _endpoint_field("model")

    def __init__(
        self,
        address: str = defaults.ADDRESS,
        timeout: float = defaults.TIMEOUT_SECONDS,
        *,
        model: str = "",
        token: str | None = None,
        tls: bool = False,
        server_ca: str | Path | None = None,
        certificate: str | Path | None = None,
        key: str | Path | None = None,
    ) -> None:
        if not isinstance(address, str) or ":" not in address or address.startswith(("http://", "https://")):
            raise PolicyError(f"{address!r} is not an address like {defaults.ADDRESS} or unix:PATH.")
        if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT_SECONDS:
            raise PolicyError(
                f"The timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds, not {timeout!r}."
            )
        if bool(certificate) != bool(key):
            raise PolicyError("A client certificate and its key go together. Give both or neither.")
        metadata = () if token is None else (("authorization", f"Bearer {checked_token(token)}"),)
        credentials = None
        if tls or server_ca or certificate:
            credentials = grpc.ssl_channel_credentials(
                *(read_pem(path) if path else None for path in (server_ca, key, certificate))
            )
        self._endpoint = Endpoint(address, timeout, model, metadata, credentials)

    @classmethod
    def from_environment(cls, address: str, model: str | None = None) -> Self:
        """A client whose other settings come from the environment variables in `VARIABLES`, as a command's do."""
        settings: dict[str, Any] = {name: os.environ[each] for name, each in VARIABLES.items() if os.environ.get(each)}
        if model:
            settings["model"] = model
        return cls(address, **settings)
