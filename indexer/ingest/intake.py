"""A bound on one message. libzmq bounds each frame, but buffers any number of them until the last."""

import fcntl
import socket
import sys
import termios
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from kvindex.indexer.ingest.transport import Connection

_IN_TURN = 4
"""How many connections are looked at in turn at each survey, and how many of those that have unread bytes."""
_MARK_SECONDS = 3600
"""Heartbeats are bytes without a message too, and must not add up."""
_BYTES_RECEIVED = slice(128, 136)
"""The place of `tcpi_bytes_received` in Linux's `tcp_info`."""


@dataclass(slots=True)
class _Mark:
    """How much libzmq had read of a connection at some moment since its last message."""

    num_bytes: int
    made: float
    passed: float | None = None
    """When it was first seen to have read too much more."""


class Intake:
    """Counts what libzmq reads between a connection's messages, as Linux's TCP tells it."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._descriptors: OrderedDict[Connection, int] = OrderedDict()
        self._marks: dict[Connection, _Mark] = {}
        self._heard: set[Connection] = set()
        """Those that have brought a message since the last survey, and can be spared their turn."""

    def watch(self, connection: Connection, descriptor: int) -> None:
        if sys.platform == "linux" and connection.socket.startswith("tcp://"):
            self._descriptors[connection] = descriptor

    def forget(self, connection: Connection) -> None:
        self._descriptors.pop(connection, None)
        self._marks.pop(connection, None)

    def note_message(self, connection: Connection) -> None:
        self._heard.add(connection)
        self._marks.pop(connection, None)

    def cut_off(self, unread: Iterable[Connection], read_until: Callable[[str], float]) -> list[Connection]:
        """End the connections that are past the bound, and return them.

        `read_until` gives the moment up to which a socket's whole messages and changes have been read.
        """
        descriptors, suspects = self._descriptors, list(islice(unread, _IN_TURN))
        for _ in range(min(_IN_TURN, len(descriptors))):
            descriptors.move_to_end(connection := next(iter(descriptors)))
            if connection not in self._heard:
                suspects.append(connection)
        self._heard.clear()
        cut = []
        for connection in suspects:
            with suppress(OSError):  # It has closed already.
                if connection in descriptors and self._cut_if_past(connection, read_until(connection.socket)):
                    self.forget(connection)
                    cut.append(connection)
        return cut

    def _cut_if_past(self, connection: Connection, read_until: float) -> bool:
        # A copy of the descriptor stays this connection's, even if libzmq closes its own meanwhile.
        with socket.fromfd(self._descriptors[connection], socket.AF_INET, socket.SOCK_STREAM) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
            waiting = int.from_bytes(fcntl.ioctl(copy, termios.FIONREAD, bytes(4)), sys.byteorder)
            taken, now = int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder) - waiting, time.monotonic()
            mark = self._marks.get(connection)
            if mark is None or now - mark.made > _MARK_SECONDS:
                self._marks[connection] = _Mark(taken, now)
            elif taken - mark.num_bytes > self.most_bytes:
                mark.passed = mark.passed or now
                if read_until > mark.passed:
                    copy.shutdown(socket.SHUT_RDWR)
                    return True
        return False
