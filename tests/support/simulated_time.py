"""An event loop whose clock jumps to its next timer, and a client that keeps a real Valkey on that clock."""

import asyncio
import selectors
from functools import cache

import hiredis

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.client import pack


class _NoWaiting(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._waiting = _NoWaiting()
        super().__init__(self._waiting)

    def time(self):
        return self._waiting.now

    def stall(self, seconds):
        """Let time pass without a turn of the loop."""
        self._waiting.now += seconds


def _unpack(packed):
    reader = hiredis.Reader()
    reader.feed(packed)
    return reader.gets()


@cache
def _load(server, loader):
    """Teach the server a script that takes the time from its last arguments. Returns how to call it."""
    text = _unpack(loader)[2]
    timeless = text.replace(b"redis.call('TIME')", b"{ARGV[#ARGV - 1], ARGV[#ARGV]}")
    return server.ask("SCRIPT", "LOAD", timeless), timeless != text


class SimulatedClient:
    """Stands in for `RedisClient`. It blocks while the server answers, so no simulated time passes."""

    address, moves = "the simulated network", 0

    def __init__(self, server, connection, is_failing):
        """`is_failing` is asked before the calls are sent, and again before their replies come."""
        self._server, self._connection, self._is_failing = server, connection, is_failing

    async def run(self, calls):
        await self._travel()
        seconds, fraction = divmod(asyncio.get_running_loop().time(), 1)
        clock = [b"%d" % seconds, b"%d" % (1e6 * fraction)]
        packed = [self._on_our_clock(call, clock) for call in calls]
        self._connection.send_packed_command([b"".join(packed)])
        replies = [self._connection.read_response(disable_decoding=True) for _ in calls]
        await self._travel()
        return [
            clock if call.packed == pack("TIME") else reply
            for call, reply in zip(calls, replies, strict=True)
        ]

    async def check_master(self):
        pass

    async def aclose(self):
        pass

    async def _travel(self):
        await asyncio.sleep(0.0005)
        if self._is_failing():
            raise StoreError("the simulated network has failed")

    def _on_our_clock(self, call, clock):
        if not call.loader:
            return call.packed
        digest, takes_clock = _load(self._server, call.loader)
        return pack("EVALSHA", digest, *_unpack(call.packed)[2:], *clock * takes_clock)
