"""The calls of the tokenizers library that differ between its two lines, which give the same ids.

Version 1 is many times as fast, but transformers needs an earlier one, so an engine's environment has that.
"""

from array import array
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import Tokenizer

_IS_SINCE_1 = hasattr(Tokenizer, "compile")
if _IS_SINCE_1:
    # More threads cost more CPU for each text, and would take the core that the event loop is on.
    tokenizers.set_max_threads(1)


def parse(source: str) -> Tokenizer:
    """Read the text of a `tokenizer.json`. Raises ValueError."""
    try:
        return Tokenizer.from_str(source)
    except Exception as error:  # Before version 1, its errors have no class of their own.
        raise ValueError(str(error)) from None


class ReadyTokenizer(Protocol):
    """A tokenizer that any thread may encode with. It neither pads nor truncates."""

    shared: "tokenizers.CompiledTokenizer"
    """For the calls that both lines have: `decode`, `token_to_id` and `get_vocab_size`."""

    def added_ids(self) -> Iterable[int]: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> NDArray[Any]:
        """Return a text's ids. Other threads run meanwhile."""


def make_ready(tokenizer: Tokenizer, *, splits_special: bool = False) -> ReadyTokenizer:
    """With `splits_special`, a special token in a text is encoded like any other characters."""
    return (_Since1 if _IS_SINCE_1 else _Before1)(tokenizer, splits_special)


class _Since1:
    def __init__(self, tokenizer: Tokenizer, splits_special: bool) -> None:
        self.shared = tokenizer.compile()
        self._splits_special = splits_special

    def added_ids(self) -> Iterable[int]:
        return self.shared.added_tokens

    def encode(self, text: str, *, add_special_tokens: bool) -> NDArray[Any]:
        encoding = self.shared.encode(
            text,
            add_special_tokens=add_special_tokens,
            encode_special_tokens=self._splits_special,
            padding=None,
            truncation=None,
        )
        return np.from_dlpack(encoding.ids_dlpack)


class _Before1:
    def __init__(self, tokenizer: Any, splits_special: bool) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = splits_special
        self.shared = tokenizer

    def added_ids(self) -> Iterable[int]:
        return list(self.shared.get_added_tokens_decoder())

    def encode(self, text: str, *, add_special_tokens: bool) -> NDArray[Any]:
        # Its plain `encode` would hold the GIL.
        (encoding,) = self.shared.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return np.frombuffer(array("I", encoding.ids), np.uint32)
