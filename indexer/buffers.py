"""The packed arrays in which ids, hashes and keys travel, so that no loop over them need be Python."""

from array import array
from typing import NewType, TypeAlias

Tokens: TypeAlias = "array[int]"
"""Token ids, typecode `I`."""

Keys: TypeAlias = "array[int]"
"""Our block keys, typecode `Q`. A key of 0 means "not known"."""

EngineHashes = NewType("EngineHashes", "array[int]")
"""The ids that one engine gave its blocks, folded to 64 bits, typecode `Q`. Never keys."""

SplitEvent: TypeAlias = "tuple[bytes, EngineHashes | None, int | None, Tokens | None]"
"""An event's other bytes, with the one entry that `extra_keys` repeats; its hashes, parent and tokens."""


def no_keys(count: int = 0) -> Keys:
    """Keys for `count` blocks of which none is known."""
    return array("Q", bytes(8 * count))
