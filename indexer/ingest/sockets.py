"""ZMQ sockets with kvindex's options, and the monitors of their connections."""

import errno
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import zmq

from kvindex.errors import SettingError

Socket: TypeAlias = zmq.Socket[bytes]
Context: TypeAlias = zmq.Context[Socket]

HEARTBEAT_SECONDS = 1
HEARTBEAT_TIMEOUT_SECONDS = 4

QUEUED_MESSAGES = 200
"""For each connection. Behind that, TCP makes the engine queue them."""

_LEAST_MARGIN_BYTES = 8 * 2**20
_WAITING_CONNECTIONS = 16_384
"""A whole fleet may connect at once, and one that finds no room waits for seconds. The kernel may cap it."""


def largest_frame(max_frame_bytes: int) -> int:
    """The most that libzmq reads of one frame."""
    return max_frame_bytes + max(max_frame_bytes, _LEAST_MARGIN_BYTES)


def open_socket(context: Context, kind: int, max_frame_bytes: int) -> Socket:
    """Open a socket that is not yet bound or connected. Raises zmq.ZMQError."""
    opened = context.socket(kind)
    opened.linger = 0
    # libzmq answers a frame past its own limit by hanging up, before it buffers any. That loses the
    # messages behind it too, so frames a little past our limit are read, and counted.
    opened.maxmsgsize = largest_frame(max_frame_bytes)
    # With a ZAP domain, libzmq refuses ZMTP 1.0, as which it would read any bytes: a web page's POST too.
    opened.zap_domain = b"kvindex"
    opened.rcvhwm = QUEUED_MESSAGES
    opened.backlog = _WAITING_CONNECTIONS
    opened.reconnect_ivl_max = 500
    opened.connect_timeout = opened.handshake_ivl = 1000 * HEARTBEAT_TIMEOUT_SECONDS
    if kind == zmq.SUB:
        opened.heartbeat_ivl = 1000 * HEARTBEAT_SECONDS
        opened.heartbeat_timeout = 1000 * HEARTBEAT_TIMEOUT_SECONDS
        # A new queue for each connection: libzmq aborts if it reconnects to one that is full.
        opened.immediate = True
        opened.subscribe(b"")
    return opened


def connect(opened: Socket, endpoint: str) -> None:
    """Dial an endpoint that has an address, which may be of another kind than the last."""
    opened.ipv6 = _is_ipv6(endpoint)
    opened.connect(endpoint)


def _is_ipv6(endpoint: str) -> bool:
    return endpoint.count(":") > 2


def bind(subscription: Socket, endpoint: str) -> None:
    """Bind a socket. Raises zmq.ZMQError or SettingError."""
    if endpoint.startswith("ipc://") and (cause := why_not_replaceable(Path(endpoint[6:]))):
        raise SettingError(f"cannot open {endpoint} for events: {cause}")
    subscription.ipv6 = _is_ipv6(endpoint)
    subscription.bind(endpoint)


def remote_host(descriptor: int) -> str:
    """The host at the other end of a connection. Empty for a Unix socket, or one that has since closed."""
    try:
        connection = socket.socket(fileno=descriptor)
        try:
            address = connection.getpeername()
        finally:
            connection.detach()
    except OSError:
        return ""
    return address[0].removeprefix("::ffff:") if isinstance(address, tuple) else ""


def why_not_replaceable(path: Path) -> str | None:
    """Servers delete whatever lies at a Unix socket's path. Only a socket that nobody listens on may go."""
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path's, it is false for a path that cannot exist
        return None
    if not path.is_socket():
        return "a file that is not a socket is there"
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return "Address already in use" if probe.connect_ex(str(path)) in (0, errno.EAGAIN) else None


class Monitor:
    """Reports a socket's connection events. Its `descriptor` becomes readable when there may be some."""

    def __init__(self, watched: Socket, events: int) -> None:
        self._watched = watched
        # pyzmq's default address is the descriptor's, which a socket that is still closing may have had.
        address = f"inproc://monitor-{secrets.token_hex(8)}"
        watched.monitor(address, events)
        self._socket = watched.context.socket(zmq.PAIR)
        # At a limit, libzmq's thread would wait for room: deaf to every socket, and with the lock that
        # closing needs.
        self._socket.rcvhwm = 0
        self._socket.connect(address)
        self.descriptor = self._socket.fileno()

    def read(self) -> Iterator[tuple[int, int]]:
        """Yield each waiting event with the descriptor of its connection."""
        with suppress(zmq.Again):
            while True:
                # pyzmq's own parser keeps an enum member for each value that it has ever seen.
                yield struct.unpack("=HI", self._socket.recv_multipart(zmq.NOBLOCK)[0])

    def close(self) -> None:
        self._watched.monitor(None, 0)
        self._socket.close(linger=0)
