"""How both clients talk to a server: names, channel options, retries, heartbeats, and when to leave a connection."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError

SERVICE = "uwcql.v1.PolicyService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# After UNAVAILABLE, a call or a step is tried again on a new connection, after each of these pauses.
RETRY_PAUSES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)
# A new connection gets this long to answer, or a timeout shorter than a handshake would never let one open.
CONNECTING_SECONDS = 2.0
# An idle stream sends a heartbeat this often, and its header tells a proxy to expect that.
HEARTBEAT_SECONDS = 2.0
HEARTBEAT_HEADER = ("uwcql-heartbeat", "1")
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # a new connection must really be new
    ("grpc.enable_retries", 0),  # ours know which requests are safe to repeat
)
# The environment variable that a command reads each of a client's settings from.
VARIABLES = {
    "model": "UWCQL_MODEL",
    "token": "UWCQL_TOKEN",
    "server_ca": "UWCQL_SERVER_CA",
    "certificate": "UWCQL_CLIENT_CERT",
    "key": "UWCQL_CLIENT_KEY",
}


def is_address(target: str | Path) -> bool:
    """Whether `target` names a server, as HOST:PORT or unix:PATH, and not an existing file."""
    return bool(re.fullmatch(r".+:\d+|unix:.+", str(target))) and not Path(target).exists()


class Attempts:
    """The tries of one request, which share one deadline on the clock of `time.monotonic`."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._pauses: Iterator[float] = iter(RETRY_PAUSES)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, failure: PolicyError) -> float:
        """The seconds to wait before the next try. It raises `failure` if the request is not to be tried again."""
        pause = next(self._pauses, None)
        if failure.code != "UNAVAILABLE" or pause is None or pause >= self.seconds_left:
            raise failure from None
        return pause


class Heartbeat:
    """The message that a stream sends while idle, or b"" for none.

    An episode writes it and its stream reads it. A stream that held the episode itself would keep it from being freed.
    """

    content = b""


class Connection:
    """A channel, and what decides when to leave it for a new one."""

    def __init__(self, channel: Any) -> None:
        self.channel, self.has_answered = channel, False
        self._opened_at, self.process = time.monotonic(), os.getpid()

    def is_inherited(self) -> bool:
        """Whether it was opened before a fork. Using, closing or freeing such a one could hang, or cut the parent."""
        return self.process != os.getpid()

    def is_spent(self, failure: PolicyError) -> bool:
        """Whether to use a new connection after this failure.

        One that has missed a deadline may have gone silent, which gRPC takes many minutes to notice.
        """
        if failure.code == "DEADLINE_EXCEEDED":
            return self.has_answered or time.monotonic() - self._opened_at > CONNECTING_SECONDS
        return failure.code == "UNAVAILABLE"  # a balancer may lead a new connection to another replica
