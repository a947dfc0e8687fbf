"""Timing the stages of one request, for the metrics and the trace."""

import time


class Stages:
    __slots__ = ("ends", "started")

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.ends: list[tuple[str, float]] = []
        """Each stage begins where the one before it ends."""

    def end(self, name: str) -> None:
        self.ends.append((name, time.perf_counter()))
