"""The one budget for the request bodies that a process has in memory, whether they arrive or wait."""

from collections.abc import Callable

from kvindex.errors import OverloadedError

_RESERVED_SHARE = 8


class BodyBudget:
    """Counts the bytes that bodies really take, never those that they declare. For one event loop.

    A body must leave as much room as it takes, up to an eighth of the budget. So large bodies cannot
    shut out smaller ones.
    """

    def __init__(self, max_bytes: int, max_body_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.max_body_bytes = max_body_bytes
        self.num_bytes = 0
        self._reserve = min(max_bytes // _RESERVED_SHARE, max_bytes - max_body_bytes)
        self._arriving: dict[Allotment, Callable[[OverloadedError], None]] = {}

    def admit(self, on_eviction: Callable[[OverloadedError], None] | None = None) -> "Allotment":
        """Return an empty allotment. A body that is still arriving says how to tell it of its eviction."""
        allotment = Allotment(self)
        if on_eviction:
            self._arriving[allotment] = on_eviction
        return allotment

    def _resize(self, own: "Allotment", num_bytes: int) -> None:
        more = num_bytes - own.num_bytes
        lacking = self.num_bytes + more + min(num_bytes, self._reserve) - self.max_bytes
        if more > 0 and lacking > 0 and not self._evict(own, num_bytes, lacking):
            own.release()
            raise self._refusal()
        self.num_bytes += more
        own.num_bytes = num_bytes

    def _evict(self, own: "Allotment", num_bytes: int, lacking: int) -> bool:
        """Make room, if that can be done. Stalled bodies give way to any, and others to a small whole one."""
        is_whole = own not in self._arriving
        victims = [
            other
            for other in self._arriving
            if other is not own and (other.is_stalled or (is_whole and other.num_bytes > 2 * num_bytes))
        ]
        if sum(other.num_bytes for other in victims) < lacking:
            return False
        victims.sort(key=lambda other: (other.is_stalled, other.num_bytes))
        while lacking > 0:
            victim = victims.pop()
            lacking -= victim.num_bytes
            tell = self._arriving[victim]
            victim.release()
            tell(self._refusal())
        return True

    def _refusal(self) -> OverloadedError:
        return OverloadedError(
            f"request bodies may take {self.max_bytes} bytes together, and there is no room for this one "
            "now (--max-buffered-bytes)"
        )


class Allotment:
    """One body's part of the budget, from its first byte until its request has ended."""

    __slots__ = ("_budget", "is_stalled", "num_bytes")

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self.num_bytes = 0
        self.is_stalled = False
        """Whether its sender has fallen behind. Whoever reads the body keeps this up to date."""

    def resize(self, num_bytes: int) -> None:
        """Take this many bytes in all. If there is no room, release all and raise OverloadedError."""
        self._budget._resize(self, num_bytes)

    def end_arrival(self) -> None:
        """Note that the body is whole, and so can no longer be evicted."""
        self._budget._arriving.pop(self, None)

    def release(self) -> None:
        self._budget._arriving.pop(self, None)
        self._budget.num_bytes -= self.num_bytes
        self.num_bytes = 0
