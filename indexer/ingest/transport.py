"""What ingest needs of a transport, and what a transport brings. `ZmqTransport` is the real one."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from kvindex.indexer.index.stream import StreamName

ReplayKey: TypeAlias = str | StreamName
"""What a replay is for: an endpoint that we dial, or a stream whose engine connects to us."""


class Connection:
    """One connection to an engine. Its address is the endpoint that we dialled, or else its host."""

    __slots__ = ("address", "is_dialled", "rank", "socket")

    def __init__(self, address: str, *, is_dialled: bool, socket: str = "") -> None:
        self.address = address
        self.is_dialled = is_dialled
        self.socket = socket or address
        """The endpoint of the socket that reads it."""
        self.rank = 0
        """The data-parallel rank of its last message, which its reader keeps here."""


class LiveMessages(msgspec.Struct, gc=False):
    """The frames of some messages in a row, with one connection and one topic."""

    connection: Connection
    topic: bytes
    queue: deque[list[bytes]]


class Overflow(NamedTuple):
    """Messages that a full queue has pushed out unread."""

    connection: Connection
    topic: bytes
    num_messages: int


class Oversized(NamedTuple):
    """A connection was ended in the middle of a message that had passed the bound."""

    connection: Connection
    most_bytes: int


class ConnectionChange(NamedTuple):
    """A connection has opened or closed."""

    connection: Connection
    is_open: bool


class ReplayReply(NamedTuple):
    """One batch from a replay socket, or its end marker, which has no number."""

    key: ReplayKey
    topic: bytes | None
    """vLLM sends it only since 0.26."""
    seq: int | None
    payload: bytes


Delivery: TypeAlias = LiveMessages | Overflow | Oversized | ConnectionChange | ReplayReply


class Transport(Protocol):
    """The sockets to the engines. Deliveries wait in it until they are taken."""

    @property
    def has_set_aside(self) -> bool:
        """Whether it holds messages that it had to read before they could be taken."""

    @property
    def level_of_all(self) -> float:
        """The oldest level of any connection, as of the last survey."""

    def level_at(self, connection: Connection) -> float:
        """The moment up to which all that had reached this process over a connection has been taken."""

    def survey(self) -> None:
        """Look at what waits. No level passes the moment of the last survey."""

    def notify(self, on_ready: Callable[[], None] | None) -> None:
        """Call `on_ready` from now on, whenever there may be something to receive."""

    def receive(self) -> Delivery | None:
        """Take the next delivery without waiting."""

    def dial(self, endpoint: str) -> None:
        """Subscribe to an engine, and do so again whenever the connection is lost. Raises SettingError."""

    def hang_up(self, endpoint: str) -> None:
        """Stop dialling an engine. Nothing more is delivered of it."""

    def ask_replay(self, key: ReplayKey, endpoint: str, start: int) -> None:
        """Request every batch from `start` on. Nothing more is delivered of an earlier request."""

    def has_reply(self, key: ReplayKey) -> bool:
        """Whether something of a replay may be waiting to be taken."""

    def end_replay(self, key: ReplayKey) -> None: ...
