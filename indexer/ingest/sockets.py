"""Opening SUB sockets, and keeping outgoing ones connected."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from indexer.errors import SettingError

# libzmq answers a frame past its own limit by hanging up, unseen. So its limit lies well above ours,
# and the frames between are read and counted.
_HARD_LIMIT_MARGIN = 256 * 2**20
_REDIAL_SECONDS = 1.0


def open_subscription(
    context: zmq.Context[zmq.Socket[bytes]], endpoint: str, *, bind: bool, max_frame_bytes: int
) -> zmq.Socket[bytes]:
    """Raises SettingError with the cause, such as a taken port."""
    try:
        subscription = context.socket(zmq.SUB)
        subscription.linger = 0
        subscription.maxmsgsize = max_frame_bytes + _HARD_LIMIT_MARGIN
        subscription.ipv6 = "[" in endpoint
        subscription.subscribe(b"")
        if bind:
            if endpoint.startswith("ipc://") and (cause := why_not_replaceable(Path(endpoint[6:]))):
                raise SettingError(f"cannot open {endpoint} for events: {cause}")
            subscription.bind(endpoint)
    except zmq.ZMQError as error:
        raise SettingError(f"cannot open {endpoint} for events: {zmq.strerror(error.errno or 0)}") from None
    return subscription


def why_not_replaceable(path: Path) -> str | None:
    """Servers delete whatever lies at a Unix socket's path. Only a socket that nobody listens on may go."""
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path's, it is false for a path that cannot exist
        return None
    if not path.is_socket():
        return "a file that is not a socket is there"
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return "Address already in use" if probe.connect_ex(str(path)) in (0, errno.EAGAIN) else None


class Dialer:
    """libzmq dials again after a lost connection, but not after one that it dropped for bad framing."""

    def __init__(self, subscription: zmq.Socket[bytes], endpoint: str, wake: Callable[[], None]) -> None:
        """`wake` must read the socket, since any call on it may use up its descriptor's signal."""
        self._wake = wake
        self._subscription = subscription
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._redial: asyncio.TimerHandle | None = None
        try:
            self._monitor = subscription.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
            )
            subscription.connect(endpoint)
        except zmq.ZMQError as error:
            raise SettingError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from None
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        self._read_monitor()

    def close(self) -> None:
        self._cancel_redial()
        self._loop.remove_reader(self._monitor.fileno())
        self._subscription.disable_monitor()
        self._monitor.close(linger=0)

    def _read_monitor(self) -> None:
        with suppress(zmq.Again):
            while True:
                event = recv_monitor_message(self._monitor, zmq.NOBLOCK)["event"]
                self._cancel_redial()
                if event == zmq.EVENT_DISCONNECTED:
                    self._redial = self._loop.call_later(_REDIAL_SECONDS, self._dial_again)

    def _cancel_redial(self) -> None:
        if self._redial:
            self._redial.cancel()

    def _dial_again(self) -> None:
        with suppress(zmq.ZMQError):
            self._subscription.disconnect(self._endpoint)
        self._subscription.connect(self._endpoint)
        self._wake()
