"""Publishes event batches over ZMQ as an engine does."""

import time
from collections.abc import Sequence

import msgspec
import zmq

_MOST_SOCKETS = 4096


class Publisher:
    """An engine's event socket, except that it can wait for a subscriber, and blocks instead of dropping."""

    def __init__(
        self, topic: str, *, bind: str | None = None, connect: str | None = None, rank: int = 0
    ) -> None:
        self.topic = topic
        self.rank = rank
        self.next_seq = 0
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)  # It counts only before the context's first socket.
        self.socket = context.socket(zmq.XPUB)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.SNDHWM, 100_000)
        self.socket.setsockopt(zmq.XPUB_NODROP, 1)
        self.socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        if connect:
            self.socket.connect(connect)
        else:
            self.socket.bind(bind or "tcp://127.0.0.1:*")
        self.endpoint: str = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def also_connect(self, endpoint: str) -> None:
        """Publish to one more subscriber, which needs a wait of its own."""
        self.socket.connect(endpoint)

    def wait_for_subscriber(self, seconds: float = 30) -> None:
        """Wait for a subscription, since whatever is published before it arrives is lost."""
        deadline = time.monotonic() + seconds
        while self.socket.poll(max(0, int(1000 * (deadline - time.monotonic())))):
            if self.socket.recv().startswith(b"\x01"):
                return
        raise TimeoutError(f"nobody subscribed to {self.endpoint} in {seconds} s")

    def publish(self, events: Sequence[object]) -> int:
        """Send one batch. Returns its number."""
        return self.publish_payload(msgspec.msgpack.encode([time.time(), events, self.rank]))

    def publish_payload(self, payload: bytes) -> int:
        self.socket.send_multipart([self.topic.encode(), self.next_seq.to_bytes(8, "big"), payload])
        self.next_seq += 1
        return self.next_seq - 1

    def close(self) -> None:
        self.socket.close()
