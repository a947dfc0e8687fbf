"""Loopback ports on which nothing listens, and which no other test is given meanwhile."""

import secrets
import socket
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

_FIRST_EPHEMERAL = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
_PORTS = range(20_000, max(_FIRST_EPHEMERAL, 30_000))
"""The system hands out none of these by itself, neither for port 0 nor for outgoing connections."""
_MOST_RESERVED = 200
_reservations: deque[socket.socket] = deque()


def free_port(in_a_row: int = 1) -> int:
    """Returns a port that stays this process's own, bound or not, until it has asked for 200 more.

    With `in_a_row`, it is the first of that many.
    """
    while len(_reservations) > _MOST_RESERVED - in_a_row:
        _reservations.popleft().close()
    while True:
        first = secrets.choice(_PORTS[: len(_PORTS) + 1 - in_a_row])
        with suppress(OSError), ExitStack() as undo:
            reservations = [undo.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(in_a_row)]
            for port, reservation in enumerate(reservations, first):
                reservation.bind(f"\0kvindex-test-port-{port}")
                socket.create_server(("127.0.0.1", port)).close()
            undo.pop_all()
            _reservations.extend(reservations)
            return first


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def free_endpoint() -> str:
    """Returns a ZMQ endpoint. Peers go on dialling a closed one, and must not reach another test there."""
    return f"tcp://127.0.0.1:{free_port()}"
