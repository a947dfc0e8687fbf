"""The load that claims imply, as columns with a row for each stream."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvindex.indexer.index.stream import StreamName

Column: TypeAlias = NDArray[np.int64]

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
        self._lay_out(np.zeros((6, 0), np.int64))

    def _lay_out(self, columns: Column) -> None:
        self._columns = columns
        self.requests: Column = columns[0]
        self.prefill_tokens: Column = columns[1]
        """Tokens that it has yet to compute."""
        self.running_tokens: Column = columns[2]
        """Tokens that its running prompts keep in its cache. Those that several share count once."""
        self.passed_over: Column = columns[3]
        """The picks that have gone to other candidates since its last claim."""
        self.name_hashes: Column = columns[4]
        self._last_used: Column = columns[5]

    def row_of(self, name: StreamName) -> int:
        row = self._rows.get(name)
        return self._add(name) if row is None else row

    def busy_row_of(self, name: StreamName) -> int | None:
        """Return a stream's row, if it has a claim."""
        row = self._rows.get(name)
        return row if row is not None and self.requests[row] else None

    def rows_of(self, names: Sequence[StreamName]) -> Column:
        """Return the rows of some candidates. They hold for as long as `generation` stays the same."""
        self._last_used[[self._rows[name] for name in names if name in self._rows]] = self._clock
        self._make_room(sum(name not in self._rows for name in names))
        return np.fromiter(map(self.row_of, names), np.int64, len(names))

    def begin_pick(self, rows: Column) -> None:
        """Count each candidate as passed over. The claim that follows undoes that for one."""
        self._clock += 1
        self._last_used[rows] = self._clock
        self.passed_over[rows] += 1

    def _add(self, name: StreamName) -> int:
        self._make_room(1)
        self._clock += 1
        row = self._rows[name] = self._free.pop()
        self.names[row] = name
        self._columns[:, row] = 0
        self._last_used[row] = self._clock
        self.name_hashes[row] = xxh3_64_intdigest(b"%d@%s" % (name[1], name[0].encode())) >> 1
        return row

    def _make_room(self, count: int) -> None:
        """Free the rows that are out of use, and then grow so that this is not soon needed again."""
        if len(self._free) >= count:
            return
        size = len(self.requests)
        oldest = self._clock - (_REMEMBERED_PICKS if size < _MANY_ROWS else 0)
        for row in np.flatnonzero((self.requests == 0) & (self._last_used < oldest)).tolist():
            if name := self.names.pop(row, None):
                del self._rows[name]
                self._free.append(row)
                self.generation += 1
        if (wanted := max(2 * (len(self._rows) + count), _FIRST_ROWS)) > size:
            self._lay_out(np.pad(self._columns, ((0, 0), (0, wanted - size))))
            self._free += range(wanted - 1, size - 1, -1)
