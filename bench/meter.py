"""Child processes' CPU time and memory, and a keep-alive client light enough not to be the bottleneck."""

import re
import socket
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Self
from urllib.parse import urlsplit

import psutil

_JSON = "application/json"


def spread(values: Sequence[float]) -> str:
    """The median, with the least and the most."""
    digits = 2 if median(values) < 10 else 0
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


class Connection:
    def __init__(self, url: str, kind: str = _JSON) -> None:
        address = urlsplit(url)
        head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: {kind}\r\n"
        self._head, self._host = head.encode(), address.netloc
        self._socket = socket.create_connection((address.hostname, address.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")

    def time_request(self, body: bytes) -> float:
        """Post the body, and return the seconds until the reply was read."""
        request, started = self._post(body), time.perf_counter()
        self._exchange(request)
        return time.perf_counter() - started

    def ask(self, body: bytes) -> bytes:
        return self._exchange(self._post(body))

    def delete(self, path: str) -> bytes:
        return self._exchange(f"DELETE {path} HTTP/1.1\r\nHost: {self._host}\r\n\r\n".encode())

    def _post(self, body: bytes) -> bytes:
        return b"%sContent-Length: %d\r\n\r\n%s" % (self._head, len(body), body)

    def _exchange(self, request: bytes) -> bytes:
        self._socket.sendall(request)
        if b" 200 " not in (status := self._replies.readline()):
            raise RuntimeError(f"the service answered {status!r}")
        length = 0
        while line := self._replies.readline().strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        return self._replies.read(length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._replies.close()
        self._socket.close()


def _cpu_clock(pid: int) -> int:
    """Linux's clock of a process's CPU time. It counts nanoseconds, where /proc counts hundredths."""
    return ~pid << 3 | 2


class Meter:
    def __init__(self, *pids: int) -> None:
        self._processes = [psutil.Process(pid) for pid in pids]

    def cpu_seconds(self) -> float:
        """User and system time of all their threads."""
        return sum(time.clock_gettime(_cpu_clock(process.pid)) for process in self._processes)

    def is_idle(self) -> bool:
        """Watch them for a second, and tell whether they used under a tenth of it."""
        before = self.cpu_seconds()
        time.sleep(1)
        return self.cpu_seconds() - before < 0.1

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes)

    def peak_resident_bytes(self) -> int:
        """Linux only."""
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self._processes]
        return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)

    def seconds_per_request(
        self, url: str, bodies: Sequence[bytes], kind: str = _JSON, least: float = 1.0
    ) -> float:
        """Post the bodies in turn, one at a time, for at least that many CPU seconds."""
        with Connection(url, kind) as connection:
            endless, count, before = cycle(bodies), 0, self.cpu_seconds()
            while (spent := self.cpu_seconds() - before) < least:
                for body in islice(endless, 20):
                    connection.time_request(body)
                    count += 1
        return spent / count
