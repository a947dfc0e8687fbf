"""Queues of messages that share a budget of bytes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass
class Budget:
    """The bytes that several queues may still take between them."""

    left: int


class BoundedQueue(Generic[_T]):
    """A queue that drops its oldest items while its budget is overdrawn, but never its last."""

    def __init__(self, budget: Budget) -> None:
        self._items: deque[tuple[_T, int]] = deque()
        self._budget = budget

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[_T]:
        return (item for item, _ in self._items)

    @property
    def first(self) -> _T:
        return self._items[0][0]

    @property
    def last(self) -> _T:
        return self._items[-1][0]

    def add(self, item: _T, num_bytes: int) -> list[_T]:
        """Append an item, and return those that were dropped for it."""
        self._items.append((item, num_bytes))
        self._budget.left -= num_bytes
        dropped = []
        while self._budget.left < 0 and len(self._items) > 1:
            dropped.append(self.pop())
        return dropped

    def pop(self) -> _T:
        item, num_bytes = self._items.popleft()
        self._budget.left += num_bytes
        return item

    def clear(self) -> None:
        while self._items:
            self.pop()
