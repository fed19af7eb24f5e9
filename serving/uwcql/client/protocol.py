"""All that the blocking client and the asyncio one share: settings, requests, retries and errors."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.credentials import checked_token, read_pem
from uwcql.client.known_card import KnownCard
from uwcql.client.policy import Observation, Step
from uwcql.client.wire import read_step
from uwcql.protos import limits
from uwcql.protos.errors import SHUTTING_DOWN, PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.tensors import as_floats, write_tensor
from uwcql.support import defaults

SERVICE = "uwcql.v1.PolicyService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = b"\x08\x01"  # a HealthCheckResponse
MAX_TIMEOUT_SECONDS = 86_400
# After UNAVAILABLE, a call or a step is tried again on a new connection, after each of these pauses.
RETRY_PAUSES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)
# A new connection gets this long to answer, or a timeout shorter than a handshake would never let one open.
CONNECTING_SECONDS = 2.0
# An idle stream sends a heartbeat this often, and its header tells a proxy to expect that.
HEARTBEAT_SECONDS = 2.0
HEARTBEAT_HEADER = ("uwcql-heartbeat", "1")
# The server refuses steps in its replies, so a stream that ends with one of these was cut, perhaps by a proxy.
CUT_STREAM_CODES = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # a new connection must really be new
    ("grpc.enable_retries", 0),  # ours know which requests are safe to repeat
)
VARIABLES = {
    "model": "UWCQL_MODEL",
    "token": "UWCQL_TOKEN",
    "server_ca": "UWCQL_SERVER_CA",
    "certificate": "UWCQL_CLIENT_CERT",
    "key": "UWCQL_CLIENT_KEY",
}


def is_address(target: str | Path) -> bool:
    return bool(re.fullmatch(r".+:\d+|unix:.+", str(target))) and not Path(target).exists()


class ClientSettings:
    """`server_ca`, `certificate` and `key` are PEM files. Any of them turns TLS on, as does `tls` alone."""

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
        self.address, self.timeout, self.model = address, timeout, model
        self._metadata = () if token is None else (("authorization", f"Bearer {checked_token(token)}"),)
        self._credentials = None
        if tls or server_ca or certificate:
            self._credentials = grpc.ssl_channel_credentials(
                *(read_pem(path) if path else None for path in (server_ca, key, certificate))
            )
        self._is_closed, self._known = False, KnownCard()

    @classmethod
    def from_environment(cls, address: str, model: str | None = None) -> Self:
        """With the settings in `VARIABLES`, as the commands take them."""
        settings: dict[str, Any] = {name: os.environ[each] for name, each in VARIABLES.items() if os.environ.get(each)}
        if model:
            settings["model"] = model
        return cls(address, **settings)

    def _open_channel(self, library: Any) -> Any:
        """`library` is `grpc` or `grpc.aio`."""
        if self._is_closed:
            raise PolicyError(f"The client of {self.address} is closed.", "FAILED_PRECONDITION")
        if self._credentials:
            return library.secure_channel(self.address, self._credentials, CHANNEL_OPTIONS)
        return library.insecure_channel(self.address, CHANNEL_OPTIONS)

    def _request(self, observation: Observation, proposed_action: ArrayLike | None = None) -> bytes:
        request = PackedRequest(model=self.model, expected=self._known.expected)
        values, request.observation_names[:] = self._known.read(observation)
        write_tensor(request.observation, values)
        if proposed_action is not None:
            write_tensor(request.proposed_action, as_floats(proposed_action, "proposed action"))
        return request.SerializeToString()

    def _read_reply(self, reply: bytes) -> Step:
        response = PackedResponse.FromString(reply)
        self._known.served_version = response.model_version
        if response.HasField("layout"):
            self._known.meet(response.layout)
        return read_step(response.decisions)

    def _open_stream(self, connection: "Connection", *requests: Iterator[bytes]) -> Any:
        method = connection.channel.stream_stream(f"/{SERVICE}/Episode")
        return method(*requests, metadata=(*self._metadata, HEARTBEAT_HEADER))

    def _explain_end_of_stream(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        if self._is_closed:
            return self._explain(grpc.StatusCode.CANCELLED)
        return self._explain(grpc.StatusCode.UNAVAILABLE if code in CUT_STREAM_CODES else code, details)

    def _check_serving(self, reply: bytes) -> None:
        if reply != SERVING:
            raise PolicyError(f"The server at {self.address} is shutting down.", "UNAVAILABLE")

    def _explain(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        address, details = self.address, details or ""
        self._known.note_refusal(code.name)
        message = {
            grpc.StatusCode.DEADLINE_EXCEEDED: f"The server at {address} gave no answer in {self.timeout:g} s.",
            grpc.StatusCode.UNIMPLEMENTED: f"The server at {address} is not a uwcql server.",
            grpc.StatusCode.CANCELLED: f"The call to {address} was cancelled: the server or the client closed.",
        }.get(code, details or code.name)
        if code is grpc.StatusCode.UNAUTHENTICATED:
            message += f" Give the client `token`, or a command {VARIABLES['token']}."
        if code is grpc.StatusCode.UNAVAILABLE and details != SHUTTING_DOWN:
            message = f"No server answers at {address}. The connection was lost, or no `uwcql serve` runs there."
            if "failed to connect" in details and not any(sign in details for sign in ("refused", "No such file")):
                what = (
                    "its certificate or ours was not accepted, or it has no TLS"
                    if self._credentials
                    else "it may need TLS"
                )
                message = f"Cannot connect to {address}: {what}. gRPC says: {details.rpartition('last error: ')[2]}"
        return PolicyError(message, code.name)


class Attempts:
    """The tries of one request, which share one deadline on the clock of `time.monotonic`."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._pauses: Iterator[float] = iter(RETRY_PAUSES)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, failure: PolicyError) -> float:
        """How long to wait before the next. If there is to be none, it raises `failure`."""
        pause = next(self._pauses, None)
        if failure.code != "UNAVAILABLE" or pause is None or pause >= self.seconds_left:
            raise failure from None
        return pause


class Heartbeat:
    """What an episode's stream sends while idle, if anything. It is apart, so that streams hold no episode alive."""

    content = b""


class Connection:
    """A channel, and what decides when to leave it for a new one."""

    def __init__(self, channel: Any) -> None:
        self.channel, self.has_answered = channel, False
        self._opened_at, self.process = time.monotonic(), os.getpid()

    def is_inherited(self) -> bool:
        """From before a fork. Using, closing or freeing it could hang, or cut the parent's connection."""
        return self.process != os.getpid()

    def is_spent(self, failure: PolicyError) -> bool:
        """A connection that has missed a deadline may have gone silent, which gRPC takes many minutes to notice."""
        if failure.code == "DEADLINE_EXCEEDED":
            return self.has_answered or time.monotonic() - self._opened_at > CONNECTING_SECONDS
        return failure.code == "UNAVAILABLE"  # a balancer may lead a new connection to another replica
