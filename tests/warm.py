"""A stand-in for `python -m MODULE ...` that has already imported the package, which takes seconds.

`python()` starts a server that does the imports, and gives the path of a small program. That program hands its
arguments, variables, folder and standard streams to a fork of the server, passes SIGINT and SIGTERM on to it, and ends
as it ends. So each command still has a process of its own. What is read on import has been read already, though.
"""

import atexit
import functools
import marshal
import os
import signal
import socket
import sys

# The small program runs this file for every command, so what only the others need is imported where it is used.

# From before any test changes them.
VARIABLES = dict(os.environ)


@functools.cache
def python():
    """The real Python where forking is unsafe: outside Linux, and with a GPU, since CUDA does not survive a fork."""
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    if sys.platform != "linux":
        return sys.executable
    folder = tempfile.TemporaryDirectory()  # not pytest's, whose name can be too long for a socket
    program, address, log = (Path(folder.name, name) for name in ("python", "socket", "log"))
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, str(address)])} "$@"\n')
    program.chmod(0o700)
    with log.open("w") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        server = subprocess.Popen([sys.executable, "-P", __file__, address], cwd=folder.name, env=VARIABLES, **streams)
    atexit.register(lambda: (server.kill(), server.communicate(), folder.cleanup()))
    news = server.stdout.readline()
    assert news, log.read_text()
    return str(program) if news == b"ready\n" else sys.executable


def _ask(address, arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(marshal.dumps((arguments, VARIABLES, os.getcwd())))  # noqa: PTH109
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(replies.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _serve(address):
    import gc
    import socketserver

    parent = os.getppid()

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        def finish_request(self, connection, _):
            _supervise(connection)

        def service_actions(self):
            super().service_actions()
            if os.getppid() != parent:  # the tests were killed
                sys.exit()

    gc.disable()
    import pytest  # noqa: F401 (for the commands that take an environment from the tests)
    import torch

    if torch.cuda.is_available():
        print("has a GPU")
        return
    _import_the_package()
    # The exporter imports most of itself on first use. This is too small to start torch's threads, which a fork loses.
    torch.onnx.export(torch.nn.Linear(1, 1).eval(), (torch.zeros(2, 1),), dynamic_shapes=({0: "rows"},), verbose=False)
    assert "huggingface_hub" not in sys.modules  # on import it reads the variables that keep the tests offline
    gc.freeze()  # or a fork's first collection would copy every page
    gc.enable()
    sys.executable = address.removesuffix("socket") + "python"  # so a sweep's processes are forks too
    with Server(address, None) as server:
        print("ready", flush=True)
        server.serve_forever()


def _import_the_package():
    import importlib
    import pkgutil

    for name in ("uwcql.cli", "uwcql.serving", "uwcql.evaluator", "uwcql.trainer"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)


def _supervise(connection):
    import threading

    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as file:
        request = marshal.load(file)
    if not (pid := os.fork()):
        connection.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os._exit(_run(*request))

    def kill_if_the_asker_is_gone():
        try:
            connection.recv(1)
        finally:
            if not ended.is_set():
                os.kill(pid, signal.SIGKILL)

    ended = threading.Event()
    threading.Thread(target=kill_if_the_asker_is_gone, daemon=True).start()
    try:
        connection.sendall(b"%d\n" % pid)
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    ended.set()
    connection.sendall(b"%d\n" % status)


def _run(arguments, variables, folder):
    """The exit status."""
    import runpy
    import threading
    import traceback

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = arguments[arguments.index("-m") + 1 :]
    if not hasattr(sys.modules.get(sys.argv[0]), "__path__"):
        sys.modules.pop(sys.argv[0], None)  # runpy warns of a program that is imported already
    atexit._clear()  # those are the server's
    status = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        status = leaving.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    # As Python ends, but without unloading torch, which is slow. A thread that hangs still shows.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    if sys.argv[2:]:
        _ask(sys.argv[1], sys.argv[2:])
    else:
        _serve(sys.argv[1])
