"""One gRPC stream for the blocking client, with a deadline for each reply."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc

from uwcql.client.endpoint import Endpoint
from uwcql.client.protocol import HEARTBEAT_SECONDS, Connection, Heartbeat

# After its last stream has ended, gRPC's polling thread needs a moment to end too.
POLLER_EXIT_SECONDS = 0.005
# How long a fork waits for replies that are under way.
LAST_REPLIES_SECONDS = 0.1

_streams: "weakref.WeakSet[BlockingStream]" = weakref.WeakSet()
_opening_or_forking = threading.RLock()


class BlockingStream:
    """One `Episode` call, with a deadline for each reply.

    gRPC has deadlines only for a whole stream, so a thread reads the replies and notes when each came.
    """

    def __init__(self, endpoint: Endpoint, connection: Connection, heartbeat: Heartbeat) -> None:
        self._endpoint, self.connection = endpoint, connection
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[bytes | None, float]] = queue.SimpleQueue()
        self._heartbeat, self._has_ended = heartbeat, False
        self._sent = self._answered = 0  # each is written by one thread
        self.reader = threading.Thread(target=self._read_replies, daemon=True)
        with _opening_or_forking:
            try:
                self._call: Any = endpoint.open_stream(connection, self._requests_and_heartbeats())
            except ValueError:  # how grpcio reports a channel that another thread has closed
                raise endpoint.explain(grpc.StatusCode.CANCELLED) from None
            self.reader.start()
            _streams.add(self)

    def is_usable(self) -> bool:
        return not self._has_ended and not self.connection.is_inherited()

    def send(self, request: bytes) -> None:
        self._sent += 1
        self._requests.put(request)

    def awaits_reply(self) -> bool:
        return self._answered < self._sent and not self._has_ended

    def receive(self, deadline: float) -> bytes:
        try:
            reply, came_at = self._replies.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise self._endpoint.explain(grpc.StatusCode.DEADLINE_EXCEEDED) from None
        if reply is None:
            raise self._endpoint.explain_end_of_stream(self._call.code(), self._call.details())
        if came_at > deadline:
            raise self._endpoint.explain(grpc.StatusCode.DEADLINE_EXCEEDED)
        self.connection.has_answered = True
        return reply

    def close(self) -> None:
        self.close_soon()
        if not self.connection.is_inherited():
            self._call.cancel()  # the thread that sends may be stuck on a silent connection

    def close_soon(self) -> None:
        """Ask the sending thread to end the call. This never blocks, so the garbage collector may call it."""
        self._requests.put(None)

    def _requests_and_heartbeats(self) -> Iterator[bytes]:
        while True:
            try:
                request = self._requests.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                request = self._heartbeat.content
            if request is None:
                self._call.cancel()
                return
            if request:
                yield request

    def _read_replies(self) -> None:
        with suppress(grpc.RpcError):
            for reply in self._call:
                self._replies.put((reply, time.monotonic()))
                self._answered += 1
        self._has_ended = True
        self._replies.put((None, time.monotonic()))


def _end_streams_before_fork() -> None:
    """Close every stream, since gRPC may crash or hang in a child forked with one open. Episodes reopen theirs."""
    _opening_or_forking.acquire()
    if streams := [stream for stream in _streams if stream.is_usable()]:
        deadline = time.monotonic() + LAST_REPLIES_SECONDS
        for stream in streams:
            while stream.awaits_reply() and time.monotonic() < deadline:
                time.sleep(0.001)
            stream.close()
        for stream in streams:
            stream.reader.join(timeout=1)
        time.sleep(POLLER_EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_end_streams_before_fork,
        after_in_parent=_opening_or_forking.release,
        after_in_child=_opening_or_forking.release,
    )
