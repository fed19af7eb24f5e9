"""The server as both clients see it: how to reach it, how to word calls to it, and what its errors mean."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from numpy.typing import ArrayLike

from uwcql.client.known_card import KnownCard
from uwcql.client.policy import Observation, Step
from uwcql.client.protocol import CHANNEL_OPTIONS, HEARTBEAT_HEADER, SERVICE, VARIABLES, Connection
from uwcql.client.wire import read_step
from uwcql.protos.errors import SHUTTING_DOWN, PolicyError
from uwcql.protos.packed_pb2 import PackedRequest, PackedResponse
from uwcql.protos.tensors import as_floats, write_tensor

SERVING = b"\x08\x01"  # a HealthCheckResponse
# The server refuses steps in its replies, so a stream that ends with one of these was cut, perhaps by a proxy.
CUT_STREAM_CODES = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


@dataclass(eq=False, repr=False)  # a repr would show the token
class Endpoint:
    """What a client shares with its episodes and their streams. It holds no connection and does no waiting."""

    address: str
    timeout: float
    model: str
    metadata: tuple[tuple[str, str], ...]
    credentials: grpc.ChannelCredentials | None
    known: KnownCard = field(default_factory=KnownCard)
    is_closed: bool = False

    def open_channel(self, library: Any) -> Any:
        """A new channel to the server, made with `library`, which is `grpc` or `grpc.aio`."""
        if self.is_closed:
            raise PolicyError(f"The client of {self.address} is closed.", "FAILED_PRECONDITION")
        if self.credentials:
            return library.secure_channel(self.address, self.credentials, CHANNEL_OPTIONS)
        return library.insecure_channel(self.address, CHANNEL_OPTIONS)

    def request(self, observation: Observation, proposed_action: ArrayLike | None = None) -> bytes:
        """The request of `Act`, or with a proposal that of `Score`."""
        request = PackedRequest(model=self.model, expected=self.known.expected)
        values, request.observation_names[:] = self.known.read(observation)
        write_tensor(request.observation, values)
        if proposed_action is not None:
            write_tensor(request.proposed_action, as_floats(proposed_action, "proposed action"))
        return request.SerializeToString()

    def read_reply(self, reply: bytes) -> Step:
        """The step in a call's reply. It also notes which model answered."""
        response = PackedResponse.FromString(reply)
        self.known.served_version = response.model_version
        if response.HasField("layout"):
            self.known.meet(response.layout)
        return read_step(response.decisions)

    def open_stream(self, connection: Connection, *requests: Iterator[bytes]) -> Any:
        """Start an `Episode` call. A blocking one reads `requests`, and an asyncio one is written to instead."""
        method = connection.channel.stream_stream(f"/{SERVICE}/Episode")
        return method(*requests, metadata=(*self.metadata, HEARTBEAT_HEADER))

    def explain_end_of_stream(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        """Like `explain`, but a stream that was merely cut is UNAVAILABLE, so that its step is tried again."""
        if self.is_closed:
            return self.explain(grpc.StatusCode.CANCELLED)
        return self.explain(grpc.StatusCode.UNAVAILABLE if code in CUT_STREAM_CODES else code, details)

    def check_serving(self, reply: bytes) -> None:
        if reply != SERVING:
            raise PolicyError(f"The server at {self.address} is shutting down.", "UNAVAILABLE")

    def explain(self, code: grpc.StatusCode, details: str | None = None) -> PolicyError:
        """The error to raise for a gRPC status, in words that name the likely fix."""
        address, details = self.address, details or ""
        self.known.note_refusal(code.name)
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
                    if self.credentials
                    else "it may need TLS"
                )
                message = f"Cannot connect to {address}: {what}. gRPC says: {details.rpartition('last error: ')[2]}"
        return PolicyError(message, code.name)
