"""The packed arrays in which ids, hashes and keys travel, so that no loop over them need be Python."""

from array import array
from typing import NewType, TypeAlias

Tokens: TypeAlias = "array[int]"
"""Token ids, typecode `I`."""

Keys: TypeAlias = "array[int]"
"""Our block keys, typecode `Q`. A key of 0 means "not known"."""

EngineHashes = NewType("EngineHashes", "array[int]")
"""The ids that one engine gave its blocks, folded to 64 bits, typecode `Q`. Never keys."""

Column: TypeAlias = "array[int]"
"""A whole number for each of some streams, typecode `Q`."""

Figures: TypeAlias = "array[float]"
"""An amount for each of some streams, typecode `d`."""

Edges: TypeAlias = list[tuple[int, int]]
"""Places in a prompt, with the holders that begin or cease to hold it there. Each holder's are in order."""


def no_keys(count: int = 0) -> Keys:
    """Keys for `count` blocks of which none is known."""
    return array("Q", bytes(8 * count))


def shared_length(first: Tokens, second: Tokens) -> int:
    """Return how many tokens two prompts have in common at their start.

    >>> shared_length(array("I", [1, 2, 3]), array("I", [1, 2, 4, 5]))
    2
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
