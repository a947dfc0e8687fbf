"""Loopback ports on which nothing listens, and which no other test is given meanwhile."""

import secrets
import socket
from collections import deque
from pathlib import Path

_FIRST_EPHEMERAL = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
_PORTS = range(20_000, max(_FIRST_EPHEMERAL, 30_000))
"""The system hands out none of these by itself, neither for port 0 nor for outgoing connections."""
_MOST_RESERVED = 200
_reservations: deque[socket.socket] = deque()


def free_port() -> int:
    """Returns a port that stays this process's own, bound or not, until it has asked for 200 more."""
    if len(_reservations) >= _MOST_RESERVED:
        _reservations.popleft().close()
    while True:
        port, reservation = secrets.choice(_PORTS), socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0kvindex-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def free_endpoint() -> str:
    """Returns a ZMQ endpoint. Peers go on dialling a closed one, and must not reach another test there."""
    return f"tcp://127.0.0.1:{free_port()}"
