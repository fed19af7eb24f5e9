"""A link between a client and a server that can fail, and the asyncio client behind a blocking face."""

import asyncio
import inspect
import socket
import threading
import time
from contextlib import contextmanager, suppress

from uwcql.client import AsyncPolicyClient, PolicyClient, PolicyError


def is_healthy(address):
    with PolicyClient(address) as client:
        try:
            client.check_health()
        except PolicyError:
            return False
    return True


class Link:
    """Relays loopback connections to `target`. Whatever comes back waits `delay` seconds."""

    def __init__(self, target):
        self.target, self.delay, self.connections = target, 0, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._silenced = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def go_silent(self):
        """The open connections swallow everything, as when a router forgets them. New ones work."""
        self._silenced.update(self._sockets)

    def cut(self):
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", int(self.target.split(":")[1])))
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += near, far
                self.connections += 1
                for source, sink in ((near, far), (far, near)):
                    threading.Thread(target=self._relay, args=(source, sink, source is far), daemon=True).start()

    def _relay(self, source, sink, is_reply):
        with suppress(OSError):
            while content := source.recv(2**16):
                time.sleep(self.delay * is_reply)
                if source not in self._silenced:
                    sink.sendall(content)
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_RDWR)


class _Blocking:
    def __init__(self, wrapped, loop):
        self._wrapped, self._loop = wrapped, loop

    def __getattr__(self, name):
        value = getattr(self._wrapped, name)
        if name == "episode":
            return lambda: _Blocking(value(), self._loop)
        if inspect.iscoroutinefunction(value):
            return lambda *a, **k: asyncio.run_coroutine_threadsafe(value(*a, **k), self._loop).result(60)
        return value


@contextmanager
def awaited_client(*arguments, **settings):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    client = _Blocking(AsyncPolicyClient(*arguments, **settings), loop)
    try:
        yield client
    finally:
        client.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
