"""Live messages that wait while a replay fills the hole before them."""

from collections import deque
from dataclasses import dataclass

from kvindex.indexer.index.local import Message

DEFAULT_MAX_HELD_BYTES = 256 * 2**20
_MESSAGE_BYTES, _EVENT_BYTES = 250, 250


@dataclass
class Budget:
    """The bytes that several queues may still take between them."""

    left: int


def _size(message: Message) -> int:
    """It is held decoded too."""
    return _MESSAGE_BYTES + _EVENT_BYTES * len(message.batch.events) + 2 * len(message.payload)


class HeldMessages:
    """Past the budget it drops its oldest, which the replay socket may still have."""

    def __init__(self, budget: Budget) -> None:
        self._messages: deque[Message] = deque()
        self._budget = budget
        self._num_unasked = 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    @property
    def first(self) -> Message:
        return self._messages[0]

    @property
    def is_first_unasked(self) -> bool:
        """Whether it came after the last request, whose reply may then have ended short of it."""
        return self._num_unasked >= len(self._messages)

    def note_asked(self) -> None:
        self._num_unasked = 0

    def add(self, message: Message) -> int:
        """Returns how many were dropped for it."""
        self._messages.append(message)
        self._num_unasked += 1
        self._budget.left -= _size(message)
        count = len(self._messages)
        while self._budget.left < 0 and len(self._messages) > 1:
            self.pop()
        return count - len(self._messages)

    def pop(self) -> Message:
        self._budget.left += _size(self._messages[0])
        return self._messages.popleft()

    def clear(self) -> None:
        while self._messages:
            self.pop()
