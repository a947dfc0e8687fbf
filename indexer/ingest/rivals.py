"""Rivals: publishers that are connected at once, and speak under one topic and rank."""

from kvindex.indexer.index.doubts import DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.ingest.transport import Connection


class Rivals:
    """Owns the open connections of each stream that has had several, and marks it while they clash.

    Connections that bring the same messages are one engine, reached in two ways.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._open: dict[StreamName, dict[Connection, bool]] = {}
        """Each stream's connections, and whether each has repeated a message of another."""
        self._names: dict[Connection, set[StreamName]] = {}

    def note_change(self, name: StreamName, last: Connection, new: Connection, is_repeat: bool) -> None:
        """Note a message that has come on another open connection than the stream's last one did."""
        known = self._open.setdefault(name, {})
        is_back = new in known
        known.setdefault(last, False)
        known[new] = is_repeat or known.get(new, False)
        for connection in (last, new):
            self._names.setdefault(connection, set()).add(name)
        is_other = not (known[new] or known[last])
        if is_back and is_other and (stream := self._index.find(*name)):
            stream.lose(DoubtKind.MIXED)
        self._mark(name)

    def closed(self, connection: Connection) -> None:
        for name in self._names.pop(connection, ()):
            del self._open[name][connection]
            self._mark(name)
            if not self._open[name]:
                del self._open[name]

    def _mark(self, name: StreamName) -> None:
        if stream := self._index.find(*name):
            stream.set_rival(list(self._open[name].values()).count(False) > 1)
