"""The Redis client: commands packed for the wire, and sent with one round trip for each node."""

import asyncio
import hashlib
import re
import ssl
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

import hiredis
from redis import exceptions
from redis.asyncio import Connection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.crc import key_slot

from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.backends.redis.address import Address, Login, Node
from kvindex.indexer.backends.redis.schema import unknown_format
from kvindex.indexer.backends.redis.tls import TlsConnector
from kvindex.masking import mask

TIMEOUT_SECONDS = 2.0
MAX_CONNECTIONS = 64

_SENTINEL_SECONDS = 0.5
_QUIET_SECONDS = 5.0
"""A subscription that has been silent for this long is asked whether it is still there."""
_MAX_REDIRECTS = 8
_FAILURES = (exceptions.RedisError, OSError)
_WRONG_NODE = (exceptions.ReadOnlyError, exceptions.ClusterDownError)
_REFUSED_LOGIN = (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)
_REFUSED_EVAL = re.compile(r"\beval\b", re.IGNORECASE)
"""A server names the command that it lacks, or that the user may not run."""

Argument: TypeAlias = bytes | str | int
Reply: TypeAlias = Any


class Command(NamedTuple):
    """A command in the form in which it is sent."""

    key: bytes
    """The one key that it touches, which decides the node."""
    packed: bytes
    loader: bytes = b""
    """For a script: the command that teaches it to a server."""


def pack(*arguments: Argument) -> bytes:
    packed: bytes = hiredis.pack_command(arguments)  # type: ignore[arg-type]
    return packed


def command(name: str, key: bytes, *arguments: Argument) -> Command:
    return Command(key, pack(name, key, *arguments))


def _as_eval(call: Command) -> Command:
    """Turn a script's call by digest into one that carries its text, which the server then keeps."""
    count, _, _, _, _, arguments = call.packed.split(b"\r\n", 5)
    text = call.loader.split(b"\r\n", 5)[5]
    return call._replace(packed=b"%s\r\n$4\r\nEVAL\r\n%s%s" % (count, text, arguments))


class Script:
    """A Lua file beside this one, as a maker of commands. One whose reply is lost may be repeated."""

    def __init__(self, name: str) -> None:
        folder = files("kvindex.indexer.backends.redis")
        text = b"".join(folder.joinpath(f"{part}.lua").read_bytes() for part in ("format", name))
        self._digest = hashlib.sha1(text, usedforsecurity=False).hexdigest()
        self._loader = pack("SCRIPT", "LOAD", text)

    def __call__(self, key: bytes, *arguments: Argument) -> Command:
        return Command(key, pack("EVALSHA", self._digest, 1, key, *arguments), self._loader)


class _Attempt(NamedTuple):
    """One try at a call: the form in which it is sent, its node, and the commands that must go before it."""

    call: Command
    node: Node
    before: tuple[bytes, ...] = ()


class _DatabaseRefusedError(exceptions.ResponseError):
    """The server's refusal to select the URL's database."""


class RedisClient:
    """Sends commands to a single server, a Sentinel's master or a Cluster.

    A Cluster needs no setting: its redirections teach us which node has each hash slot. Only the
    connections are redis-py's, since its pipelines take three to six times the CPU.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self.moves = 0
        """Goes up whenever a key may have come to be on another server."""
        tls = TlsConnector(address.tls, address.nodes) if address.tls else None
        self._connections = _Connections(address.login, address.db, tls)
        self._sentinels = _Connections(address.sentinel_login, 0, tls)
        self._known = list(address.nodes)
        """Servers or Sentinels. The first is asked first."""
        self._master: Node | None = None
        self._routes: dict[int, Node] = {}
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        self._master_checked = 0.0
        self._may_eval = True
        """False once EVAL has been refused. Scripts are then taught by SCRIPT LOAD."""

    async def run(self, calls: Sequence[Command]) -> list[Reply]:
        """Send calls and return their replies, or raise StoreError. They may run in any order, or twice."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._room:
                with suppress(exceptions.ConnectionError, exceptions.ClusterDownError):
                    return await self._run(calls)
                await self._start_over()  # The server may have closed an idle connection, or left.
                return await self._run(calls)
        except _FAILURES as error:
            if not isinstance(error, exceptions.ResponseError) or isinstance(error, _WRONG_NODE):
                await self._start_over()
            raise self._translate(error) from None

    async def listen(self, *channels: str) -> AsyncIterator[bytes]:
        """Yield the messages on these channels, until the connection fails with a StoreError."""
        connections: list[AbstractConnection] = []
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                connections.append(connection := self._connections.take(await self._first_node()))
                await connection.send_packed_command(pack("SUBSCRIBE", *channels), check_health=False)
            while True:
                reply = await connection.read_response(disable_decoding=True, timeout=_QUIET_SECONDS)
                if reply is None:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
                        await connection.send_packed_command(pack("PING"), check_health=False)
                        reply = await connection.read_response(disable_decoding=True)
                if reply[0] == b"message":
                    yield reply[2]
        except _FAILURES as error:
            await self._start_over()
            raise self._translate(error) from None
        finally:
            await _close(connections)

    async def check_master(self) -> None:
        """Ask the Sentinels for the master again, since a demoted one goes on answering for a while."""
        if self._master and time.monotonic() - self._master_checked > _SENTINEL_SECONDS:
            try:
                await self._find_master()
            except (StoreError, *_FAILURES):
                self._known.append(self._known.pop(0))

    async def aclose(self) -> None:
        await self._connections.close_idle()
        await self._sentinels.close_idle()

    async def _first_node(self) -> Node:
        return (self._master or await self._find_master()) if self.address.master else self._known[0]

    async def _run(self, calls: Sequence[Command]) -> list[Reply]:
        first = await self._first_node()
        if self._routes:
            pending = {
                i: _Attempt(call, self._routes.get(key_slot(call.key), first)) for i, call in enumerate(calls)
            }
            return await self._follow(calls, pending, [None] * len(calls))
        replies = (await self._connections.exchange({first: [call.packed for call in calls]}))[first]
        pending = {
            i: self._try_again(calls[i], _Attempt(calls[i], first), reply)
            for i, reply in enumerate(replies)
            if isinstance(reply, Exception)
        }
        return await self._follow(calls, pending, replies) if pending else replies

    async def _follow(
        self, calls: Sequence[Command], pending: dict[int, _Attempt], replies: list[Reply]
    ) -> list[Reply]:
        """Send calls until none is redirected. `pending` has the next attempts, by their calls' numbers."""
        for _ in range(_MAX_REDIRECTS):
            requests: dict[Node, list[bytes]] = {}
            places = []
            for call, node, before in pending.values():
                commands = requests.setdefault(node, [])
                commands += (*before, call.packed)
                places.append(len(commands) - 1)
            answers = await self._connections.exchange(requests)
            sent, pending = pending, {}
            for (i, attempt), place in zip(sent.items(), places, strict=True):
                replies[i] = answers[attempt.node][place]
                for reply in answers[attempt.node][place - len(attempt.before) : place + 1]:
                    if isinstance(reply, Exception):
                        pending[i] = self._try_again(calls[i], attempt, reply)
                        break
            if not pending:
                return replies
        raise exceptions.ResponseError("its nodes keep redirecting to each other")

    def _try_again(self, call: Command, failed: _Attempt, error: Exception) -> _Attempt:
        """Return the attempt that an error reply asks for, or raise the error."""
        lacks_script = isinstance(error, exceptions.NoScriptError) and call.loader not in failed.before
        if lacks_script and self._may_eval:
            return failed._replace(call=_as_eval(call))
        if failed.call is not call and _REFUSED_EVAL.search(str(error)):
            self._may_eval, lacks_script = False, True
        if lacks_script:
            return _Attempt(call, failed.node, (call.loader, *failed.before))
        if call.loader and _has_no_own_code(error):  # That is how a script reports a command it may not run.
            raise exceptions.NoPermissionError(str(error))
        if not isinstance(error, exceptions.AskError):
            raise error
        self.moves += 1
        other = Node(error.host or failed.node.host, error.port)
        if not isinstance(error, exceptions.MovedError):
            return _Attempt(call, other, (pack("ASKING"),))
        self._routes[error.slot_id] = other
        if other not in self._known:
            self._known.append(other)
        return _Attempt(call, other)

    async def _start_over(self) -> None:
        self.moves += 1
        self._routes.clear()
        self._master, self._may_eval = None, True
        self._known.append(self._known.pop(0))
        await self.aclose()

    async def _find_master(self) -> Node:
        """Ask each Sentinel in turn for the master. Raises the last one's failure if none names it."""
        question = [pack("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.address.master or "")]
        self._master_checked = time.monotonic()
        failure: Exception = exceptions.ConnectionError("no Sentinel answers")
        for sentinel in list(self._known):
            try:
                async with asyncio.timeout(_SENTINEL_SECONDS):
                    (reply,) = (await self._sentinels.exchange({sentinel: question}))[sentinel]
            except _FAILURES as error:
                failure = error
                continue
            if isinstance(reply, list) and len(reply) == 2:
                self._known.sort(key=lambda node: node != sentinel)
                master = Node(reply[0].decode(), int(reply[1]))
                self.moves += master != self._master
                self._master = master
                return master
            cause = "knows no such master" if reply is None else "is no Sentinel"
            failure = StoreRefusedError(f"the store {self.address} cannot be found: {sentinel} {cause}")
        raise failure

    def _translate(self, error: Exception) -> StoreError:
        address = self.address
        store = f"the store at {address}"
        text = mask(str(error), address.login.password, address.sentinel_login.password)[:300]
        if isinstance(error, _REFUSED_LOGIN):
            return StoreRefusedError(f"{store} refused the login: the user or password is wrong, or missing")
        code, _, detail = text.partition(" ")
        if code in ("FORMAT", "WRONGTYPE"):
            return unknown_format(address, detail.partition(" ")[0].encode() if code == "FORMAT" else None)
        if isinstance(error, exceptions.NoPermissionError):
            return StoreRefusedError(f"{store} refused a command: {text}")
        if isinstance(error.__context__, ssl.SSLCertVerificationError):
            return StoreRefusedError(f"{store} has a certificate that is not trusted: {text}")
        if isinstance(error, exceptions.InvalidResponse | _DatabaseRefusedError):
            return StoreRefusedError(f"{store} does not fit the --store URL: {text}")
        if isinstance(error, TimeoutError):
            return StoreError(f"{store} did not answer in time")
        verb = "failed" if isinstance(error, exceptions.ResponseError) else "cannot be reached"
        return StoreError(f"{store} {verb}: {text}")


class _Connections:
    """A pool of connections to single servers. One that fails is closed, as replies may be in flight."""

    def __init__(self, login: Login, db: int, tls: TlsConnector | None) -> None:
        self._options: dict[str, Any] = {"db": db, "protocol": 2, **login._asdict()}
        self._options |= {"socket_timeout": None, "socket_connect_timeout": None}
        self._options["driver_info"] = None  # Else each connection sends CLIENT SETINFO, which needs a right.
        self._idle: defaultdict[Node, list[AbstractConnection]] = defaultdict(list)
        self._tls = tls

    async def exchange(self, requests: dict[Node, list[bytes]]) -> dict[Node, list[Reply]]:
        """Send each node its commands, and only then read. A command's error is returned as its reply."""
        busy = {node: self.take(node) for node in requests}
        try:
            for node, connection in busy.items():
                await connection.send_packed_command(b"".join(requests[node]), check_health=False)
            replies = {
                node: await _read(connection, len(requests[node])) for node, connection in busy.items()
            }
        except BaseException as error:
            await _close(list(busy.values()))
            if self._options["db"] and _has_no_own_code(error):  # Only a connection's set-up raises a reply.
                raise _DatabaseRefusedError(str(error)) from None
            raise
        for node, connection in busy.items():
            self._idle[node].append(connection)
        return replies

    async def close_idle(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        await _close([connection for several in idle.values() for connection in several])

    def take(self, node: Node) -> AbstractConnection:
        if idle := self._idle.get(node):
            return idle.pop()
        if not node.port:
            return UnixDomainSocketConnection(path=node.host, **self._options)
        if self._tls:
            return self._tls.connection(node, self._options)
        return Connection(host=node.host, port=node.port, **self._options)


def _has_no_own_code(error: BaseException) -> bool:
    """Whether it is an error reply with the general code, ERR, for which redis-py has no type."""
    return type(error) is exceptions.ResponseError and error.status_code == "ERR"


async def _read(connection: AbstractConnection, count: int) -> list[Reply]:
    replies = []
    for _ in range(count):
        try:
            replies.append(await connection.read_response(disable_decoding=True))
        except exceptions.ResponseError as error:
            replies.append(error)
    return replies


async def _close(connections: list[AbstractConnection]) -> None:
    for connection in connections:
        with suppress(*_FAILURES):
            await connection.disconnect(nowait=True)
