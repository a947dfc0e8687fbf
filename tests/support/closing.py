"""The base of whatever the harness starts and must stop again."""

from contextlib import ExitStack
from typing import Self


class Closing:
    """A `with` block ends in `close`, which unwinds `_exits` unless a subclass has its own."""

    _exits: ExitStack

    def close(self) -> None:
        self._exits.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
