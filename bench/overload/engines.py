"""Many engines on one address, each with a socket of its own, and the events that they publish."""

import random
import resource
import time
from collections import deque

import msgspec
import numpy as np
import zmq

from kvindex.app.tools.engine import WireEvent, removed_event, stored_event
from tests.support.closing import Closing
from tests.support.service import ServiceClient, wait_for

MODEL = "bench"
BLOCK_TOKENS = 16
PREFILL_TOKENS = 2048
SYSTEM_PROMPT = list(range(1000, 1256))
"""What every engine holds, so that each is a candidate for every request."""

_KEPT_STEPS = 32
_ENGINE_QUEUE = 100_000
"""vLLM's own limit, past which it drops messages."""


class Engines(Closing):
    """Engines that connect to a service. One thread at a time may use them."""

    def __init__(self, endpoint: str, count: int) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.pods = [f"pod-{number}" for number in range(count)]
        self.num_sent = [0] * count
        self._endpoint = endpoint
        self._rng = np.random.default_rng(1)
        self._steps: list[deque[list[int]]] = [deque() for _ in range(count)]
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, count + 1)
        self._sockets = [self._context.socket(zmq.XPUB) for _ in range(count)]
        for socket in self._sockets:
            socket.sndhwm, socket.rcvtimeo, socket.linger = _ENGINE_QUEUE, 60_000, 0
            socket.set(zmq.XPUB_VERBOSE, 1)
            socket.connect(endpoint)
        self.wait_for_subscriptions()
        for number in range(count):
            self.store(number, SYSTEM_PROMPT)

    def wait_for_subscriptions(self) -> None:
        """Wait until the service has subscribed to each engine, for the first time or again."""
        for socket in self._sockets:
            while not socket.recv().startswith(b"\x01"):
                pass

    def reconnect(self, pause: float = 0) -> None:
        """End every connection and then make it anew, as a proxy does when it restarts."""
        for socket in self._sockets:
            socket.disconnect(self._endpoint)
        time.sleep(pause)
        for socket in self._sockets:
            socket.connect(self._endpoint)
        self.wait_for_subscriptions()

    def publish(self, number: int, events: list[WireEvent]) -> None:
        topic, seq = f"kv@{self.pods[number]}@{MODEL}".encode(), self.num_sent[number].to_bytes(8)
        self._sockets[number].send_multipart([topic, seq, msgspec.msgpack.encode([time.time(), events, 0])])
        self.num_sent[number] += 1

    def store(self, number: int, tokens: list[int]) -> None:
        self.publish(number, [stored_event(self._hashes(len(tokens)), None, tokens, BLOCK_TOKENS)])

    def clear(self, number: int) -> None:
        self._steps[number].clear()
        self.publish(number, [{"type": "AllBlocksCleared"}])

    def step(self, number: int, num_tokens: int) -> None:
        """Store new tokens, and evict those of an old step."""
        hashes, steps = self._hashes(num_tokens), self._steps[number]
        events = [
            stored_event(hashes, None, self._rng.integers(128_000, size=num_tokens).tolist(), BLOCK_TOKENS)
        ]
        steps.append(hashes)
        if len(steps) > _KEPT_STEPS:
            events.insert(0, removed_event(steps.popleft()))
        self.publish(number, events)

    def run(self, rate: float, seconds: float, num_tokens: int) -> float:
        """Publish steps at an even pace, from engines chosen at random. Returns the rate that was reached."""
        started, choose = time.monotonic(), random.Random(sum(self.num_sent)).randrange
        for count in range(total := round(rate * seconds)):
            if (early := started + count / rate - time.monotonic()) > 0:
                time.sleep(early + 0.002)
            self.step(choose(len(self.pods)), num_tokens)
        return total / (time.monotonic() - started)

    def wait_until_applied(self, service: ServiceClient, seconds: float = 60) -> None:
        """Wait until the service shows each engine's last message."""
        last = {pod: count - 1 for pod, count in zip(self.pods, self.num_sent, strict=True)}
        wait_for(
            lambda: {row["pod"]: row["last_seq"] for row in service.pods()} == last,
            "the events",
            seconds,
            0.05,
        )

    def bearable_rate(self, service: ServiceClient, rate: float, num_tokens: int) -> float:
        """Return the rate, or half of what a writer sustains with no callers if that is less.

        A writer merges a pod's changes when it is late, so it loses nothing at rates at which no answer is
        fresh. A rate counts as sustained only if events reach the store within half a second.
        """
        while True:
            self.run(2 * rate, 3, num_tokens)
            lag = service.metric("kvindex_store_lag_seconds") + service.metric(
                "kvindex_ingest_backlog_seconds"
            )
            self.wait_until_applied(service)
            if lag < 0.5 or rate < 10:
                return rate
            rate *= 0.7

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _hashes(self, num_tokens: int) -> list[int]:
        hashes: list[int] = self._rng.integers(2**63, size=num_tokens // BLOCK_TOKENS).tolist()
        return hashes
