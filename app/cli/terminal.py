"""Tables and lines for a terminal. Names come from the network, so they are only ever text."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_BAR_WIDTH = 12


def printable(text: str) -> str:
    r"""Return the text as one line, with nothing that a terminal would act on.

    >>> printable("a\x1b[2J\nb")
    'a\\x1b[2J\\nb'
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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


def score_bar(score: float) -> str:
    filled = round(score * _BAR_WIDTH)
    return f"{score:.3f} {'#' * filled}{'.' * (_BAR_WIDTH - filled)}"
