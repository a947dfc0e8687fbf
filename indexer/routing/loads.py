"""The load that claims imply, as columns with a row for each stream."""

from array import array
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from kvindex.indexer import core
from kvindex.indexer.buffers import Column, Figures
from kvindex.indexer.index.stream import StreamName

_FIRST_ROWS = 64
_MANY_ROWS = 2**17
_REMEMBERED_PICKS = 10_000


class LoadTable:
    """Gives each stream a row, which lasts while it has a claim or is a candidate of recent picks."""

    def __init__(self) -> None:
        self.names: dict[int, StreamName] = {}
        self.generation = 0
        """Goes up whenever a row is freed."""
        self._rows: dict[StreamName, int] = {}
        self._free: list[int] = []
        self._clock = 0
        """Counts picks, and new rows too, since a caller that picks by itself only claims."""
        self.requests: Figures = array("d")
        self.prefill_tokens: Figures = array("d")
        """Tokens that it has yet to compute."""
        self.running_tokens: Figures = array("d")
        """Tokens that its running prompts keep in its cache. Those that several share count once."""
        self.passed_over: Column = array("Q")
        """The picks that have gone to other candidates since its last claim."""
        self.name_hashes: Column = array("Q")
        self._last_used: Column = array("Q")

    def row_of(self, name: StreamName) -> int:
        row = self._rows.get(name)
        return self._add(name) if row is None else row

    def busy_row_of(self, name: StreamName) -> int | None:
        """Return a stream's row, if it has a claim."""
        row = self._rows.get(name)
        return row if row is not None and self.requests[row] else None

    def rows_of(self, names: Sequence[StreamName]) -> Column:
        """Return the rows of some candidates. They hold for as long as `generation` stays the same."""
        known = [self._rows[name] for name in names if name in self._rows]
        for row in known:
            self._last_used[row] = self._clock
        self._make_room(len(names) - len(known))
        return array("Q", map(self.row_of, names))

    def begin_pick(self, rows: Column) -> int:
        """Count each candidate as passed over, and return the highest count. The pick's claim resets one."""
        self._clock += 1
        return core.pass_over(rows, self.passed_over, self._last_used, self._clock)

    def _add(self, name: StreamName) -> int:
        self._make_room(1)
        self._clock += 1
        row = self._rows[name] = self._free.pop()
        self.names[row] = name
        self.prefill_tokens[row] = self.running_tokens[row] = self.passed_over[row] = 0
        self._last_used[row] = self._clock
        self.name_hashes[row] = xxh3_64_intdigest(b"%d@%s" % (name[1], name[0].encode())) >> 1
        return row

    def _make_room(self, count: int) -> None:
        """Free the rows that are out of use, and then grow so that this is not soon needed again."""
        if len(self._free) >= count:
            return
        size = len(self.requests)
        oldest = self._clock - (_REMEMBERED_PICKS if size < _MANY_ROWS else 0)
        is_unused = (np.array(self.requests) == 0) & (np.array(self._last_used, np.int64) < oldest)
        for row in np.flatnonzero(is_unused).tolist():
            if name := self.names.pop(row, None):
                del self._rows[name]
                self._free.append(row)
                self.generation += 1
        if (wanted := max(2 * (len(self._rows) + count), _FIRST_ROWS)) > size:
            figures = self.requests, self.prefill_tokens, self.running_tokens
            for column in *figures, self.passed_over, self.name_hashes, self._last_used:
                column.frombytes(bytes(column.itemsize * (wanted - size)))
            self._free += range(wanted - 1, size - 1, -1)
