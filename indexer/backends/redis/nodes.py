"""Connections to single servers."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

from redis.asyncio.connection import (
    AbstractConnection,
    Connection,
    RedisSSLContext,
    SSLConnection,
    UnixDomainSocketConnection,
)
from redis.exceptions import RedisError, ResponseError

from kvindex.errors import SettingError
from kvindex.indexer.backends.redis.address import Login, Node, Tls
from kvindex.indexer.backends.redis.calls import Reply


class Connections:
    """A pool. A connection that fails or is cancelled is closed, since it may have replies in flight."""

    def __init__(self, login: Login, db: int, tls: Tls | None) -> None:
        self._options: dict[str, Any] = {"db": db, "protocol": 2, **login._asdict()}
        self._options |= {"socket_timeout": None, "socket_connect_timeout": None}
        self._idle: defaultdict[Node, list[AbstractConnection]] = defaultdict(list)
        self._tls = tls and RedisSSLContext(cert_reqs="required", **tls._asdict())
        try:
            if self._tls:
                self._tls.get()  # Reading certificates takes milliseconds, so connections share them.
        except OSError as error:
            raise SettingError(f"the --store URL's certificates cannot be read: {error}") from None

    async def exchange(self, requests: dict[Node, list[bytes]]) -> dict[Node, list[Reply]]:
        """Send each node its commands, and only then read. A command's error is returned as its reply."""
        busy = {node: self._take(node) for node in requests}
        try:
            for node, connection in busy.items():
                await connection.send_packed_command(b"".join(requests[node]), check_health=False)
            replies = {
                node: await _read(connection, len(requests[node])) for node, connection in busy.items()
            }
        except BaseException:
            await _close(list(busy.values()))
            raise
        for node, connection in busy.items():
            self._idle[node].append(connection)
        return replies

    async def close_idle(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        await _close([connection for several in idle.values() for connection in several])

    def _take(self, node: Node) -> AbstractConnection:
        if idle := self._idle.get(node):
            return idle.pop()
        if not node.port:
            return UnixDomainSocketConnection(path=node.host, **self._options)
        if self._tls is None:
            return Connection(host=node.host, port=node.port, **self._options)
        connection = SSLConnection(host=node.host, port=node.port, **self._options)
        connection.ssl_context = self._tls
        return connection


async def _read(connection: AbstractConnection, count: int) -> list[Reply]:
    replies = []
    for _ in range(count):
        try:
            replies.append(await connection.read_response(disable_decoding=True))
        except ResponseError as error:
            replies.append(error)
    return replies


async def _close(connections: list[AbstractConnection]) -> None:
    for connection in connections:
        with suppress(RedisError, OSError, asyncio.TimeoutError):
            await connection.disconnect(nowait=True)
