"""A line on a terminal's standard error that shows how far a long job has got."""

import sys
import time

_REDRAW_SECONDS = 0.2


class ProgressLine:
    """Shows nothing unless standard error is a terminal."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._next_draw = 0.0

    def show(self, text: str) -> None:
        if self._is_terminal and (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            # The cursor goes back, so that a log line takes this one's place.
            print(f"\x1b[K{text}\r", end="", file=sys.stderr, flush=True)

    def show_share(self, verb: str, done_bytes: int, total_bytes: int) -> None:
        if total_bytes:
            self.show(f"{verb}: {min(1, done_bytes / total_bytes):.0%} of {total_bytes / 1e6:,.1f} MB")
        else:
            self.show(verb)

    def close(self) -> None:
        if self._next_draw:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
