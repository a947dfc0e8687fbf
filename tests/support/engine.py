"""An engine's two sockets, with a replay socket that can be told to misbehave."""

import threading
import time
from collections import deque
from collections.abc import Sequence

import msgspec
import zmq

from kvindex.app.tools.publisher import Publisher
from tests.support.ports import free_endpoint

_END = b"\xff" * 8


class ReplayingPublisher(Publisher):
    """`sends_topic` is the framing of vLLM since 0.26, and of SGLang."""

    def __init__(
        self,
        topic: str,
        *,
        bind: str | None = None,
        connect: str | None = None,
        replay: str | None = None,
        rank: int = 0,
        buffer_steps: int = 10_000,
        sends_topic: bool = True,
    ) -> None:
        super().__init__(
            topic, bind=bind or (None if connect else free_endpoint()), connect=connect, rank=rank
        )
        self.buffer: deque[tuple[int, bytes]] = deque(maxlen=buffer_steps)
        self.requests: list[int] = []
        self.answers = True
        self.most_batches: int | None = None
        """A longer reply is cut short there, without its end marker."""
        self._head = [b"", topic.encode()] if sends_topic else [b""]
        self._router = self.socket.context.socket(zmq.ROUTER)
        self._router.linger, self._router.sndhwm = 0, 0
        self._router.bind(replay or free_endpoint())
        self.replay = self._router.getsockopt_string(zmq.LAST_ENDPOINT)
        self._is_closing = False
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    @property
    def flag(self) -> str:
        return f"--connect={self.endpoint},replay={self.replay}"

    def publish_payload(self, payload: bytes) -> int:
        self.buffer.append((self.next_seq, payload))
        return super().publish_payload(payload)

    def lose(self, events: Sequence[object]) -> int:
        """Number a batch and keep it for replay, but send it to nobody."""
        self.buffer.append((self.next_seq, msgspec.msgpack.encode([time.time(), events, self.rank])))
        self.next_seq += 1
        return self.next_seq - 1

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()
        self._router.close()
        super().close()

    def _answer(self) -> None:
        while not self._is_closing:
            if self._router.poll(20):
                client, _, first = self._router.recv_multipart()
                self.requests.append(start := int.from_bytes(first, "big"))
                batches = [(seq, payload) for seq, payload in self.buffer.copy() if seq >= start]
                for seq, payload in batches[: self.most_batches] if self.answers else ():
                    self._router.send_multipart([client, *self._head, seq.to_bytes(8, "big"), payload])
                if self.answers and len(batches) <= (self.most_batches or len(batches)):
                    self._router.send_multipart([client, *(b"" for _ in self._head), _END, b""])
