"""Finds caches that have become smaller. Their stores may hardly rise, while each block lives less long."""

from collections import deque
from typing import NamedTuple

_FULL_PERIODS = 4
_MOST_SHARE = 2 / 3
_MOST_GROWTH = 1.1
_LEAST_SECONDS = 40


class Room:
    """The blocks that one stream holds when it is full, as it is whenever it evicts. A restart keeps this."""

    __slots__ = ("_recent", "latest", "usual")

    def __init__(self) -> None:
        self.latest = self.usual = 0
        self._recent: deque[int] = deque(maxlen=_FULL_PERIODS)

    def note(self, held: int, is_full: bool) -> None:
        """Note a period's end."""
        if is_full:
            self._recent.append(held)
            self.latest = held
        self.latest = max(self.latest, held)
        # A long prefill evicts before it stores, so one period tells little.
        self.usual = max(self.usual, min(self._recent, default=0), held if not self._recent else 0)

    def accept(self) -> None:
        """Take the present size for the usual one."""
        self.usual = self.latest
        self._recent.clear()


class Loss(NamedTuple):
    """From this time on, the caches have held only this share of their blocks."""

    began: float
    share: float


class Shrinkage:
    """Tells when a model's caches have been much smaller than usual for some time."""

    def __init__(self) -> None:
        self.has_recovered = False
        """Whether the caches have grown back most of the way since the last loss."""
        self._halfway = 0.0
        self._since: float | None = None
        self._least = 0.0
        self._loss: Loss | None = None

    def add(self, room: float, usual: float, now: float) -> bool:
        """Add the average pod's room in a period. Returns whether that makes a loss clear."""
        if room >= _MOST_SHARE * usual:
            self._since = None
        elif self._since is None or room > _MOST_GROWTH * self._least:  # A cache that grows is not full.
            self._since, self._least = now, room
        elif now >= self._since + _LEAST_SECONDS:
            self._loss, self._since = Loss(self._since, room / usual), None
            self._halfway = (room + usual) / 2
        self.has_recovered = room > self._halfway
        return self._loss is not None

    def take_loss(self) -> Loss | None:
        loss, self._loss = self._loss, None
        return loss
