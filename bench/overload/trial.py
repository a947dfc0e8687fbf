"""What a trial is given, and what it reports."""

from typing import NamedTuple


class Store(NamedTuple):
    """The store of one run of a trial. It is empty at the start."""

    name: str
    url: str
    """The value of `--store`."""

    @property
    def is_shared(self) -> bool:
        return self.name != "memory"


class Figure(NamedTuple):
    """One measurement, and whether it is as it must be. None is for one with no target."""

    what: str
    value: str
    holds: bool | None = None
    is_timed: bool = False
    """Whether it depends on the machine's speed, so that a test may not rely on it."""
