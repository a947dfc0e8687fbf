"""Shows on a terminal's standard error how far a long job has got."""

import sys

from rich.console import Console
from rich.progress import Progress


class ProgressBar(Progress):
    """The share of some files that a job has read. It shows inside `with`, and only on a terminal."""

    def __init__(self, job: str) -> None:
        console = Console(stderr=True, quiet=not sys.stderr.isatty())
        super().__init__(console=console, transient=True, disable=console.quiet)
        self._job = self.add_task(job, total=None)

    def show(self, done_bytes: int, total_bytes: int) -> None:
        self.update(self._job, completed=done_bytes, total=total_bytes or None)
