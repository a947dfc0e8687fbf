"""The interface of a vocabulary."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvindex.tokenization.backend import Ids


class AddedTokenSpec(NamedTuple):
    """A token that is matched in the text before anything else is done."""

    text: str
    normalized: bool = False
    lstrip: bool = False
    single_word: bool = False


class Encoder(Protocol):
    """A vocabulary, which turns text into ids and back."""

    added: list[AddedTokenSpec]
    size: int
    """Every id is below this."""
    digest: bytes

    def chunks(self, parts: list[str]) -> Iterable[list[str]]:
        """Regroup a text's parts as the model's own tokenizer would encode them, usually in one go."""

    def encode(self, text: str) -> Ids:
        """Return a text's ids, with no BOS or EOS added."""

    def wrapping(self) -> tuple[Ids, Ids]:
        """What the vocabulary's own post-processor puts before and after a text."""

    def decode(self, ids: Ids) -> str: ...

    def token_id(self, token: str) -> int | None: ...


def as_ids(values: NDArray[Any]) -> Ids:
    """Convert an array of ids in one copy, which numpy makes without the GIL."""
    ids = array("I", [0]) * len(values)
    np.copyto(np.frombuffer(ids, np.uint32), values, "unsafe")
    return ids
