"""Starts `kvindex` commands as child processes.

Importing the service takes about a second, and most tests need far less. So within `forking()`, a command is
forked from a fork server, which has done the imports once. It is still a process of its own, with its own
signals, output and exit status. Outside it, or with variables that are read on import, Python starts afresh.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_CORE = "KVINDEX_CORE"
_MOST_BYTES = 2**20


class ForkedProcess:
    """A forked command, with those methods of `subprocess.Popen` that tests use."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.pid = int(channel.recv(32))
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._channel, select.POLLIN)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("kvindex", timeout or 0)
            with self._channel:
                self.returncode = int(self._channel.recv(32))
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


Process = subprocess.Popen[bytes] | ForkedProcess


class _ForkServer:
    """A process that has imported kvindex, and forks a command for each request."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._requests, theirs = _socket_pair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.launcher", str(theirs.fileno())],
                env={"OPENBLAS_NUM_THREADS": "1", **environment},
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def fork(self, arguments: Sequence[str], environment: Mapping[str, str], files: list[int]) -> Process:
        ours, theirs = _socket_pair()
        with theirs:
            request = json.dumps([arguments, environment, str(Path.cwd())]).encode()
            socket.send_fds(self._requests, [request], [theirs.fileno(), *files])
        return ForkedProcess(ours)

    def close(self) -> None:
        self._requests.close()
        self._process.wait()


_usual_variables: dict[str, str] = {}
"""Those of `_read_on_import` for which commands are forked. Empty outside `forking()`."""
_servers_by_core: dict[str, _ForkServer] = {}


@contextmanager
def forking() -> Iterator[None]:
    _usual_variables.update(_read_on_import(os.environ))
    try:
        yield
    finally:
        _usual_variables.clear()
        while _servers_by_core:
            _servers_by_core.popitem()[1].close()


def launch(
    arguments: Sequence[str], variables: Mapping[str, str], stdin: IO[Any], stdout: IO[Any], stderr: IO[Any]
) -> Process:
    """Starts `kvindex` with these arguments, and with these variables beside this process's."""
    environment = {**os.environ, **variables}
    core = environment.get(_CORE, "compiled")
    if _read_on_import(environment) != _usual_variables or core not in ("compiled", "python"):
        command = [sys.executable, "-m", "kvindex", *arguments]
        return subprocess.Popen(command, env=environment, stdin=stdin, stdout=stdout, stderr=stderr)
    if core not in _servers_by_core:
        _servers_by_core[core] = _ForkServer({**_usual_variables, _CORE: core})
    files = [file.fileno() for file in (stdin, stdout, stderr)]
    return _servers_by_core[core].fork(arguments, environment, files)


def _read_on_import(environment: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that are known to be read later, or never."""
    later = (
        "KVINDEX_",
        "OTEL_EXPORTER_",
        "OTEL_BSP_",
        "PYTEST_CURRENT_TEST",
        "OPENBLAS_NUM_THREADS",
        "SSL_CERT_FILE",
    )
    return {name: value for name, value in environment.items() if not name.startswith(later)}


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _serve_forks(requests: socket.socket) -> None:
    """Returns only in a command's process, once that has its arguments, variables, folder and files."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _MOST_BYTES, 4)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    channel, *files = descriptors
    if pid := os.fork():  # Only a parent learns the exit status, so this process stays to report it.
        with suppress(OSError):
            os.write(channel, b"%d" % pid)
            os.write(channel, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, descriptor in enumerate(files):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    sys.argv[1:], environment, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


if __name__ == "__main__":
    for module in pkgutil.walk_packages(importlib.import_module("kvindex.app").__path__, "kvindex.app."):
        importlib.import_module(module.name)
    importlib.import_module("kvindex.indexer.backends.redis.backend")
    gc.freeze()
    _serve_forks(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_module("kvindex", run_name="__main__", alter_sys=True)
