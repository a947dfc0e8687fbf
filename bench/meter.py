"""A child process's CPU time and memory, and a keep-alive client light enough not to be the bottleneck."""

import socket
from collections.abc import Sequence
from itertools import cycle, islice
from typing import BinaryIO
from urllib.parse import urlsplit

import psutil

_LEAST_CPU_SECONDS = 1.0
"""The system counts CPU time in hundredths of a second."""


class Meter:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        times = self._process.cpu_times()
        return times.user + times.system

    def resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def seconds_per_request(self, url: str, bodies: Sequence[bytes]) -> float:
        """Post the bodies in turn, one at a time, until enough CPU time has passed to measure."""
        address = urlsplit(url)
        head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
        requests = cycle(
            [b"%sContent-Length: %d\r\n\r\n%s" % (head.encode(), len(body), body) for body in bodies]
        )
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = connection.makefile("rb")
            count, before = 0, self.cpu_seconds()
            while (spent := self.cpu_seconds() - before) < _LEAST_CPU_SECONDS:
                for request in islice(requests, 20):
                    connection.sendall(request)
                    _read_reply(replies)
                    count += 1
        return spent / count


def _read_reply(replies: BinaryIO) -> None:
    if b" 200 " not in (status := replies.readline()):
        raise RuntimeError(f"the service answered {status!r}")
    length = 0
    while line := replies.readline().strip():
        if line.lower().startswith(b"content-length:"):
            length = int(line.partition(b":")[2])
    replies.read(length)
