"""Looks up engines' host names, so that libzmq never has to.

libzmq would do it on the thread that reads every socket, so one slow name would hold up all engines' events.
It would also dial only one kind of address.
"""

import asyncio
import re
import socket
import threading
from contextlib import suppress

from kvindex.indexer.hosts import ip_of, with_port

_FRESH_SECONDS = 1.0
"""An answer is used for this long, by all the ranks of a host and all their tries."""
_MOST_THREADS = 64
_NAMED = re.compile(r"tcp://(?P<host>\w[\w.-]*):\d+", re.ASCII)


def has_host_name(endpoint: str) -> bool:
    """Whether an endpoint's host has to be looked up.

    >>> [has_host_name(each) for each in ("tcp://vllm-0:5557", "tcp://[::1]:5557", "ipc:///tmp/kv")]
    [True, False, False]
    """
    named = _NAMED.fullmatch(endpoint)
    return named is not None and not ip_of(named["host"])


class Resolver:
    """Turns endpoints with host names into endpoints with addresses. Use and close it on one event loop."""

    def __init__(self) -> None:
        self._lookups: dict[str, asyncio.Task[list[str]]] = {}
        self._threads = asyncio.Semaphore(_MOST_THREADS)

    async def resolve(self, endpoint: str) -> list[str]:
        """Wait until the host has an address. Return one endpoint for each kind that it has, IPv4 first."""
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        while True:
            if host not in self._lookups:
                self._lookups[host] = asyncio.create_task(self._look_up(host))
            if addresses := await asyncio.shield(self._lookups[host]):
                return [f"tcp://{with_port(address, int(port))}" for address in addresses]
            await asyncio.sleep(_FRESH_SECONDS)

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()

    async def _look_up(self, host: str) -> list[str]:
        loop = asyncio.get_running_loop()
        answers: asyncio.Queue[list[str]] = asyncio.Queue()

        def ask() -> None:
            addresses = _addresses_of(host)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(answers.put_nowait, addresses)

        # The loop's own few threads serve the store and HTTP too, and the process would wait for them to end.
        try:
            async with self._threads:
                threading.Thread(target=ask, name="resolve", daemon=True).start()
                return await answers.get()
        except RuntimeError:  # The system has no thread to spare.
            return []
        finally:
            loop.call_later(_FRESH_SECONDS, self._lookups.pop, host)


def _addresses_of(host: str) -> list[str]:
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    firsts = {family: str(address[0]) for family, *_, address in reversed(entries)}
    return [firsts[family] for family in sorted(firsts)]
