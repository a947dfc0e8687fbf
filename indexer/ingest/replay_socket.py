"""Asking an engine's replay socket for the batches that it still has."""

import logging
from collections.abc import Callable

import zmq

from kvindex.indexer import core
from kvindex.indexer.ingest.pump import RUN_BYTES, Pump, Received, Tap
from kvindex.indexer.ingest.sockets import Socket

logger = logging.getLogger("kvindex")

_END = b"\xff" * 8


class ReplaySocket:
    """Each request has a socket of its own, so that no reply to an earlier one can be taken for its."""

    def __init__(
        self,
        pump: Pump,
        endpoint: str,
        on_batch: Callable[[bytes | None, int, bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        """`on_batch` gets the topic, which vLLM sends only since 0.26, the number and the payload."""
        self._pump = pump
        self._endpoint = endpoint
        self._on_batch = on_batch
        self._on_end = on_end
        self._socket: Socket | None = None

    def ask(self, start: int) -> None:
        self.hang_up()
        try:
            self._socket = socket = self._pump.open(
                zmq.DEALER, self._endpoint, Tap(self._receive, self._handle)
            )
            socket.connect(self._endpoint)
            socket.send_multipart([b"", start.to_bytes(8, "big")], zmq.NOBLOCK)
        except zmq.ZMQError as error:  # The request then times out, like any that gets no answer.
            logger.warning("cannot ask the replay socket %s: %s", self._endpoint, error)

    def hang_up(self) -> None:
        if self._socket is not None:
            self._pump.discard(self._socket)
            self._socket = None

    def _receive(self, most: int) -> list[Received]:
        messages = core.receive_messages(self._socket, most, RUN_BYTES) if self._socket else []
        return [Received(frames) for frames, _ in messages]

    def _handle(self, run: list[Received]) -> None:
        """One at a time, since each may end the request."""
        frames = run[0].frames
        if len(frames) in (3, 4) and len(frames[-2]) == 8:
            if frames[-2] == _END:
                self._on_end()
            else:
                topic = frames[1] if len(frames) == 4 else None
                self._on_batch(topic, int.from_bytes(frames[-2], "big"), frames[-1])
