"""Reads a vocabulary from `tokenizer.json`."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, set_max_threads

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.backend import Ids
from kvindex.tokenization.encoders.base import AddedTokenSpec, as_ids
from kvindex.tokenization.files import ModelFiles, read_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# More threads cost more CPU for each text, and would take the core that the event loop is on.
set_max_threads(1)


class JsonEncoder:
    """The pipeline of a `tokenizer.json`. That file alone decides it; a class name in another never does."""

    def __init__(self, files: ModelFiles) -> None:
        path = files.folder / "tokenizer.json"
        source = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(source)
            self._compiled = tokenizer.compile()
            if missing := self._missing_tokens(files):
                tokenizer.add_tokens(missing)
                self._compiled = tokenizer.compile()
        except ValueError as error:
            raise NoTokenizerError(f"{path} is broken: {error}") from None
        added = self._compiled.added_tokens
        self._splits_special = files.tokenizer_config.get("split_special_tokens") is True
        matched = [token for token in added.values() if not (token.special and self._splits_special)]
        self.added = [AddedTokenSpec(t.content, t.normalized, t.lstrip, t.single_word) for t in matched]
        self.size = max(self._compiled.get_vocab_size(), max(added, default=0) + 1)
        self.digest = hashlib.sha256(
            source.encode() + repr((missing, self._splits_special)).encode()
        ).digest()

    def _missing_tokens(self, files: ModelFiles) -> list[AddedToken]:
        """Return the tokens that only `tokenizer_config.json` lists, which the engine's loader adds too."""
        listed: dict[str, dict[str, Any]] = {
            token["content"]: token for token in files.added_tokens().values()
        }
        for text in (*files.special_tokens.values(), *files.further_special_tokens()):
            listed.setdefault(text, {"special": True})
        present = {token.content for token in self._compiled.added_tokens.values()}
        return [
            AddedToken(text, **{flag: token[flag] for flag in _FLAGS if flag in token})
            for text, token in listed.items()
            if text not in present
        ]

    def chunks(self, parts: list[str]) -> Iterable[list[str]]:
        return (parts,)

    def encode(self, text: str) -> Ids:
        encoding = self._compiled.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=self._splits_special,
            padding=None,
            truncation=None,
        )
        return as_ids(np.from_dlpack(encoding.ids_dlpack))

    def wrapping(self) -> tuple[Ids, Ids]:
        bare = self.encode("a")
        whole = array("I", self._compiled.encode("a", padding=None, truncation=None).ids)
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def decode(self, ids: Ids) -> str:
        return self._compiled.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)
