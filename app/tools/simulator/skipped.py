"""The count of a trace's lines that cannot be simulated, by cause."""

from collections import Counter
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from kvindex.app.tools.simulator.log_files import TraceError


class Cause(StrEnum):
    """Why a line is left out."""

    NOT_JSON = auto()
    NO_PROMPT = auto()
    NO_TIME = auto()
    NO_TOKENIZER = auto()
    NEEDS_ENGINE = auto()
    TOO_LONG = auto()
    FAILED = auto()
    INVALID = auto()


_WORDS = {
    Cause.NOT_JSON: "cut short or not JSON",
    Cause.NO_PROMPT: "with no prompt",
    Cause.NO_TIME: "with no time like the others'",
    Cause.NO_TOKENIZER: "with no tokenizer",
    Cause.NEEDS_ENGINE: "that only an engine can render",
    Cause.TOO_LONG: "too long",
    Cause.FAILED: "that had failed",
    Cause.INVALID: "with a field that cannot be used",
}


class Place(NamedTuple):
    """Where an entry stands."""

    path: Path
    within: str


class Skipped:
    """The lines that were left out: how many for each cause, and the first of each."""

    def __init__(self) -> None:
        self.counts = Counter[Cause]()
        self._examples: dict[Cause, str] = {}

    def add(self, cause: Cause, place: Place, detail: str) -> None:
        self.counts[cause] += 1
        self._examples.setdefault(cause, f"{place.path}, {place.within}: {detail}")

    def check(self, num_lines: int, max_share: float) -> None:
        """Raise TraceError if too many of these lines are left out, or all."""
        total = self.counts.total()
        if total and (total == num_lines or total > max_share * num_lines):
            limit = "" if total == num_lines else f", which is over --max-skipped {max_share:g}"
            example = self._examples[self.counts.most_common(1)[0][0]]
            raise TraceError(
                f"{total:,} of {num_lines:,} lines cannot be used ({self._list()}){limit}. {example}"
            )

    def notes(self, num_lines: int) -> list[str]:
        """Say what is missing, with no text of the trace."""
        total = self.counts.total()
        return [f"Left out: {total:,} of {num_lines:,} lines ({self._list()})."] if total else []

    def warnings(self) -> list[str]:
        return [
            f"left out {count:,} {_WORDS[cause]}; the first is {self._examples[cause]}"
            for cause, count in self.counts.most_common()
        ]

    def _list(self) -> str:
        return ", ".join(f"{count:,} {_WORDS[cause]}" for cause, count in self.counts.most_common())
