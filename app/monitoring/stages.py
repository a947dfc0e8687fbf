"""The times of the stages of one request, for the metrics and the trace."""

import time
from typing import Literal, TypeAlias

Stage: TypeAlias = Literal["parse", "tokenize", "lookup", "reply"]


class Stages:
    """A stopwatch that starts when it is made, and notes when each stage ends."""

    __slots__ = ("ends", "started")

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.ends: list[tuple[Stage, float]] = []
        """Each stage begins where the one before it ends."""

    def end(self, name: Stage) -> None:
        self.ends.append((name, time.perf_counter()))
