"""vLLM's `extra_keys`: the untagged list of what else went into each block's hash."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from kvindex.indexer.keys import Mark, embedding_mark, media_mark

_MAX_OFFSET = 2**31

BlockExtras: TypeAlias = list[Any] | None


class Extras(NamedTuple):
    """The salt and the marks that a store's `extra_keys` hold."""

    salt: str | None
    marks: Sequence[Mark]
    bare_media: bool


def read_extras(
    blocks: Sequence[BlockExtras], block_size: int, adapter: str | None, *, at_root: bool
) -> Extras:
    """Sort each block's elements into salt and marks.

    The order is adapter name, media items, salt (first block of a prompt only), embeddings. A salt may
    be spelt like the adapter, so only the first element can be the adapter.

    >>> read_extras([["sql", "sql"], ["sql", ["cat", 3]]], 16, "sql", at_root=True)
    Extras(salt='sql', marks=(Mark(position=19, identity=b'I\\x03\\x00\\x00\\x00cat'),), bare_media=False)
    """
    adapter_alone = [adapter]
    salt, bare_media = None, False
    marks: set[Mark] = set()
    for i, elements in enumerate(blocks):
        if not elements or elements == adapter_alone:
            continue
        elements = elements[1:] if elements[0] == adapter else elements[:]
        if i == 0 and at_root:
            salt = _take_salt(elements, blocks[1] if len(blocks) > 1 else None, adapter)
        for element in elements:
            match element:
                # An image has one for each block, and class patterns would cost several times as much.
                case [identifier, offset] if (
                    isinstance(identifier, str) and isinstance(offset, int) and offset < _MAX_OFFSET
                ):
                    if offset >= 0:  # A negative offset continues an item that an earlier key covers.
                        marks.add(media_mark(i * block_size + offset, identifier, adapter))
                case str():
                    bare_media = True
                    marks.add(media_mark(i * block_size, element, adapter))
                case bytes():
                    marks.add(embedding_mark(i * block_size, element))
                case _:
                    raise ValueError("extra_keys holds an element of an unknown form")
    return Extras(salt, tuple(sorted(marks)), bare_media)


def _take_salt(first: list[Any], second: BlockExtras, adapter: str | None) -> str | None:
    """The salt is the last string, unless that recurs in the next block, as a bare media id does."""
    for i in reversed(range(len(first))):
        element = first[i]
        if isinstance(element, str):
            if element != adapter and second and element in second:
                return None
            del first[i]
            return element
    return None
