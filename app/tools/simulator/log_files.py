"""Splits a log into its entries: JSON Lines, one JSON array, or indented objects as `jq` prints them."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import msgspec
from msgspec import Raw

from kvindex.app.captures.capture import is_meta_line
from kvindex.app.captures.lines import read_lines
from kvindex.errors import KvindexError

MAX_ENTRY_BYTES = 2**30
"""Of a line, which may be a whole array."""
NEEDS = "input_length and hash_ids, or one of token_ids, prompt, messages and input"

_ARRAY_START = re.compile(rb"\s*\[\s*(\{|\]|$)")
_FIRST_LINES = 100


class TraceError(KvindexError):
    """A trace that cannot be simulated."""


def read_entries(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each entry's place, such as `line 3`, and its text. Raises KvindexError."""
    lines = read_lines(path, max_bytes=MAX_ENTRY_BYTES)
    first = list(islice(lines, _FIRST_LINES))
    if not first:
        return
    start, lines = first[0][1], chain(first, lines)
    if is_meta_line(start):
        raise TraceError(
            f"{path} is a capture of engines' events, which `kvindex replay` reads. "
            "A simulation needs a log of requests, or --workload"
        )
    if _ARRAY_START.match(start):
        yield from _items(path, b"".join(line for _, line in lines))
    elif start.rstrip() == b"{":
        yield from _indented(lines)
    elif any(line.lstrip().startswith(b"{") for _, line in first):
        yield from ((f"line {number}", line) for number, line in lines)
    else:
        is_table = any(re.search(rb"[,;\t]", line) for _, line in first)
        raise TraceError(
            f"{path} {'looks like CSV' if is_table else 'is not JSON'}. A trace is JSON Lines or a JSON "
            f"array, and each request needs {NEEDS}. Lengths alone do not tell which prompts share a prefix"
        )


def _items(path: Path, text: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        items = msgspec.json.decode(text, type=list[Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{path} begins as one JSON array, but is not one: {error}") from None
    return ((f"item {number}", bytes(item)) for number, item in enumerate(items, 1))


def _indented(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[str, bytes]]:
    """An object begins wherever a brace opens a line."""
    start, parts = 0, list[bytes]()
    for number, line in lines:
        if line.startswith(b"{"):
            if parts:
                yield f"line {start}", b"".join(parts)
            start, parts = number, []
        parts.append(line)
    yield f"line {start}", b"".join(parts)
