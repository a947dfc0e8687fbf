"""The claimed prompts, as a radix tree over their chained keys."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct, field

from kvindex.indexer.routing.claims import KEY_BYTES, STEP


class Stretch(Struct, eq=False):
    """A node: consecutive keys that the same claimed prompts have. Streams go by their rows of load."""

    parent: "Stretch | None"
    keys: bytes
    num_prompts: int = 0
    running: dict[int, int] = field(default_factory=dict)
    """How many of those prompts each stream has."""
    promised: dict[int, int] = field(default_factory=dict)
    """How many of them each stream has yet to store."""
    children: "dict[bytes, Stretch]" = field(default_factory=dict)
    """By their first keys."""


Match: TypeAlias = tuple[Stretch, int]
"""A stretch that a prompt shares, wholly or in part, and the token at which that ends."""


class PrefixTree:
    """Finds the streams that share a prompt's prefix, in one step for each point at which claims part.

    A prompt is known by its last stretch, which stays the same object through splits and merges.
    """

    def __init__(self) -> None:
        self._root = Stretch(None, b"")

    def match(self, keys: bytes) -> list[Match]:
        """Return the stretches that a prompt shares, from its start on. Changes nothing."""
        matches, stretch, start = [], self._root, 0
        while child := stretch.children.get(keys[start : start + KEY_BYTES]):
            is_whole = keys.startswith(own := child.keys, start)
            stretch, start = child, start + (len(own) if is_whole else _shared_bytes(own, keys, start))
            matches.append((child, start // KEY_BYTES * STEP))
            if not is_whole:
                break
        return matches

    def add(self, keys: bytes, matches: Sequence[Match], row: int) -> tuple[Stretch, int]:
        """Add a stream's prompt, given its matches. Returns its last stretch, and the stream's new tokens."""
        last, end = matches[-1] if matches else (self._root, 0)
        if matches:
            last = _split(last, (end - (matches[-2][1] if matches[1:] else 0)) // STEP * KEY_BYTES)
        if rest := keys[end // STEP * KEY_BYTES :]:
            last = last.children.setdefault(rest[:KEY_BYTES], Stretch(last, rest))
        new_bytes = 0
        for stretch in _up_from(last):
            new_bytes += 0 if row in stretch.running else len(stretch.keys)
            stretch.num_prompts += 1
            stretch.running[row] = stretch.running.get(row, 0) + 1
            stretch.promised[row] = stretch.promised.get(row, 0) + 1
        return last, new_bytes // KEY_BYTES * STEP

    def note_stored(self, last: Stretch, row: int) -> None:
        """End a prompt's promise. Call it once for each prompt, before `remove`."""
        for stretch in _up_from(last):
            _count_down(stretch.promised, row)

    def move(self, last: Stretch, old: int, new: int, *, is_promised: bool) -> tuple[int, int]:
        """Give a prompt to another stream. Returns the tokens that `old` is rid of and that `new` gains."""
        freed_bytes = new_bytes = 0
        for stretch in _up_from(last):
            new_bytes += 0 if new in stretch.running else len(stretch.keys)
            for counts in (stretch.running, stretch.promised)[: 1 + is_promised]:
                _count_down(counts, old)
                counts[new] = counts.get(new, 0) + 1
            freed_bytes += 0 if old in stretch.running else len(stretch.keys)
        return freed_bytes // KEY_BYTES * STEP, new_bytes // KEY_BYTES * STEP

    def remove(self, last: Stretch, row: int) -> int:
        """Remove a stream's prompt. Returns how many tokens no other prompt of the stream has."""
        freed_bytes, kept = 0, last
        for stretch in _up_from(last):
            stretch.num_prompts -= 1
            _count_down(stretch.running, row)
            freed_bytes += 0 if row in stretch.running else len(stretch.keys)
            if stretch.parent and not stretch.num_prompts:
                kept = stretch.parent
                del kept.children[stretch.keys[:KEY_BYTES]]
        _merge_into_only_child(kept)
        return freed_bytes // KEY_BYTES * STEP


def _shared_bytes(own: bytes, keys: bytes, start: int) -> int:
    """Measure how far `keys[start:]` agrees with `own`. Chained keys agree up to a point, and never after."""

    def differs(number: int) -> bool:
        place = number * KEY_BYTES
        return not keys.startswith(own[place : place + KEY_BYTES], start + place)

    return KEY_BYTES * bisect_left(range(len(own) // KEY_BYTES), True, key=differs)


def _up_from(stretch: Stretch) -> list[Stretch]:
    stretches = []
    while stretch.parent:
        stretches.append(stretch)
        stretch = stretch.parent
    return stretches


def _count_down(counts: dict[int, int], row: int) -> None:
    if counts[row] == 1:
        del counts[row]
    else:
        counts[row] -= 1


def _split(stretch: Stretch, size: int) -> Stretch:
    """Return the stretch that ends after `size` bytes of this one."""
    if stretch.parent is None or size == len(stretch.keys):
        return stretch
    head, tail = stretch.keys[:size], stretch.keys[size:]
    counts = stretch.num_prompts, stretch.running.copy(), stretch.promised.copy()
    upper = Stretch(stretch.parent, head, *counts, {tail[:KEY_BYTES]: stretch})
    stretch.parent.children[head[:KEY_BYTES]] = upper
    stretch.parent, stretch.keys = upper, tail
    return upper


def _merge_into_only_child(stretch: Stretch) -> None:
    if stretch.parent and len(stretch.children) == 1:
        (child,) = stretch.children.values()
        if child.num_prompts == stretch.num_prompts:
            child.parent, child.keys = stretch.parent, stretch.keys + child.keys
            stretch.parent.children[child.keys[:KEY_BYTES]] = child
