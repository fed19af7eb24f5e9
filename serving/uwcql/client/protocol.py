"""All that the blocking client and the asyncio one share: settings, requests, retries and errors."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from uwcql.client.policy import Step, lane_ids
from uwcql.client.wire import read_step
from uwcql.protos import defaults
from uwcql.protos.credentials import checked_token, read_pem
from uwcql.protos.errors import SHUTTING_DOWN, PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.tensors import Floats, as_floats, write_tensor

SERVICE = "uwcql.v1.PolicyService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = b"\x08\x01"  # a HealthCheckResponse
MAX_TIMEOUT_SECONDS = 86_400
# After UNAVAILABLE, a call or an episode's first step is tried again on a new connection, after each of these pauses.
RETRY_PAUSES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy
    ("grpc.max_receive_message_length", defaults.MAX_MESSAGE_BYTES),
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
        self._is_closed = False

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

    def _request(self, observations: Floats, proposed_action: ArrayLike | None = None) -> bytes:
        request = PackedRequest(model=self.model)
        write_tensor(request.observation, observations)
        if proposed_action is not None:
            write_tensor(request.proposed_action, as_floats(proposed_action, "proposed action"))
        return request.SerializeToString()

    def _check_serving(self, reply: bytes) -> None:
        if reply != SERVING:
            raise PolicyError(f"The server at {self.address} is shutting down.", "UNAVAILABLE")

    def _explain(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        address, details = self.address, details or ""
        message = {
            grpc.StatusCode.DEADLINE_EXCEEDED: f"The server at {address} gave no answer in {self.timeout:g} s.",
            grpc.StatusCode.UNIMPLEMENTED: f"The server at {address} is not a uwcql server.",
            grpc.StatusCode.CANCELLED: f"The call to {address} was cancelled: the server or the client closed.",
        }.get(code, details or code.name)
        if code is grpc.StatusCode.UNAUTHENTICATED:
            message += f" Give the client `token`, or a command {VARIABLES['token']}."
        if code is grpc.StatusCode.UNAVAILABLE and details != SHUTTING_DOWN:
            message = f"No server answers at {address}. It has stopped, or `uwcql serve` was never started there."
            if "failed to connect" in details and not any(sign in details for sign in ("refused", "No such file")):
                what = (
                    "its certificate or ours was not accepted, or it has no TLS"
                    if self._credentials
                    else "it may need TLS"
                )
                message = f"Cannot connect to {address}: {what}. gRPC says: {details.rpartition('last error: ')[2]}"
        return PolicyError(message, code.name)


class Attempts:
    """The tries of one request, which share one deadline."""

    def __init__(self, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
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


class EpisodeMessages:
    """What an episode sends and is told. Resets and clears travel with the next step."""

    def __init__(self, model: str) -> None:
        self.model_version = ""  # known after the first step, and the same to the end
        self._next = PackedRequest(model=model)
        self._ended_because: str | None = None

    def reset(self, lanes: Sequence[int] | None = None) -> None:
        self._next.end_all |= lanes is None
        self._next.ended_lanes.extend(() if lanes is None else lane_ids(lanes))

    def clear_alarm(self, lanes: Sequence[int] | None = None) -> None:
        self._next.clear_all |= lanes is None
        self._next.cleared_lanes.extend(() if lanes is None else lane_ids(lanes))

    def _check_open(self) -> None:
        if self._ended_because is not None:
            raise PolicyError(f"This episode has ended; open a new one.{self._ended_because}", "FAILED_PRECONDITION")

    def _request(self, observations: Floats, lanes: Sequence[int], applied_action: ArrayLike | None) -> bytes:
        self._check_open()
        request = self._next
        if applied_action is not None:
            applied_action = as_floats(applied_action, "applied action")
        if ids := lane_ids(lanes):
            request.lanes.extend(ids)
        self._next = PackedRequest()
        write_tensor(request.observation, observations)
        if applied_action is not None:
            write_tensor(request.applied_action, applied_action)
        return request.SerializeToString()

    def _step(self, reply: bytes) -> Step:
        response = PackedResponse.FromString(reply)
        self.model_version = response.model_version
        return read_step(response.decisions)

    def _end(self, failure: BaseException | None) -> None:
        if self._ended_because is None:
            self._ended_because = f" It failed earlier: {failure}" if isinstance(failure, PolicyError) else ""


def read_reply(reply: bytes) -> Step:
    return read_step(PackedResponse.FromString(reply).decisions)
