"""Tables, lines and progress for a terminal. Names come from the network, so they are only ever text."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from io import FileIO, RawIOBase
from pathlib import Path
from typing import cast

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    r"""Return the text as one line, with nothing that a terminal would act on.

    >>> printable("a\x1b[2J\nb")
    'a\\x1b[2J\\nb'
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(text: str) -> None:
    print(printable(f"kvindex: warning: {text}"), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)


def describe_tiers(tiers: Mapping[str, int]) -> str:
    return ", ".join(f"{tier} {count}" for tier, count in tiers.items())


class ProgressBar(Progress):
    """The share of some files that a job has read. It shows inside `with`, and only on a terminal."""

    def __init__(self, job: str) -> None:
        console = Console(stderr=True, quiet=not sys.stderr.isatty())
        super().__init__(console=console, transient=True, disable=console.quiet)
        self._job = self.add_task(job, total=None)
        self._total_bytes = 0

    def open_counted(self, path: Path) -> RawIOBase:
        """Open a file, and add it to the job. A pipe has no size, and does not count."""
        if not path.is_file():
            return FileIO(path)
        self._total_bytes += path.stat().st_size
        return cast(RawIOBase, self.open(path, "rb", buffering=0, total=self._total_bytes, task_id=self._job))
