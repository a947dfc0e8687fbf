"""Loads one model's tokenizer from its folder."""

import hashlib
from array import array
from pathlib import Path

import numpy as np

from kvindex.errors import InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import Ids, ModelSpec
from kvindex.tokenization.chat.template import ChatRenderer
from kvindex.tokenization.encoders import open_encoder
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.profiles import Choices
from kvindex.tokenization.request import TextRequest
from kvindex.tokenization.segments import SegmentCache, choose_marker


class ModelTokenizer:
    """One model's vocabulary and chat templates, loaded and ready. Safe to share between threads."""

    def __init__(self, folder: Path, spec: ModelSpec, cache: SegmentCache) -> None:
        """Load the files, and run none of the model's code. Raises NoTokenizerError."""
        self.folder = folder
        files = ModelFiles(folder)
        self.encoder = encoder = open_encoder(files)
        self.chat = ChatRenderer(files, spec)
        self.marker = choose_marker(
            encoder.added, self.chat.sample("user", "assistant", "user", "assistant", "user")
        )
        self.turn_token = encoder.token_id(self.marker) if self.marker else None
        self._cache = cache

        own = {name: encoder.token_id(text) for name, text in files.special_tokens.items()}
        bos_id, eos_id = own.get("bos_token"), own.get("eos_token")
        self.bos_id = next(iter(files.listed_ids("bos_token_id")), None) if bos_id is None else bos_id
        self.eos_ids = sorted({*files.listed_ids("eos_token_id"), *([] if eos_id is None else [eos_id])})

        self.before, self.after = encoder.wrapping()
        """What `add_special_tokens` puts round a text: the post-processor's ids, as the flags amend them."""
        flags = files.tokenizer_config
        if spec.add_bos_token and self.bos_id is None:
            raise NoTokenizerError("add_bos_token is set, but its files name no BOS token")
        _amend(self.before, 0, self.bos_id, flags.get("add_bos_token"), spec.add_bos_token)
        _amend(self.after, len(self.after), eos_id, flags.get("add_eos_token"), spec.add_eos_token)

        deciding = (
            self.before,
            self.after,
            sorted(self.chat.sources.items()),
            sorted(files.special_tokens.items()),
        )
        self.fingerprint = hashlib.sha256(encoder.digest + repr(deciding).encode()).hexdigest()[:32]

    def encode(self, request: TextRequest, choices: Choices | None = None, *, trusted: bool = False) -> Ids:
        """Tokenize a request for one prompt. With no `choices`, the first guess applies."""
        choices = choices or Choices()
        parts = [request.text] if request.messages is None else self.chat.render(request, trusted=trusted)
        return self.encode_text(parts, choices, request.adds_special_tokens, request.cache_salt)

    def encode_text(
        self, parts: list[str], choices: Choices, adds_special_tokens: bool, salt: str | None
    ) -> Ids:
        """Tokenize the parts as one text."""
        ids = self.before[:] if adds_special_tokens else array("I")
        try:
            for chunk in self.encoder.chunks(parts):
                self._cache.append_ids(ids, self.encoder, self.marker, chunk, salt)
        except (UnicodeError, TypeError):
            raise InvalidTextError("messages: they render to text that is not valid Unicode") from None
        if adds_special_tokens:
            ids += self.after
        return ids

    def decode(self, ids: Ids) -> str:
        if ids and np.frombuffer(ids, np.uint32).max() >= self.encoder.size:
            raise InvalidTextError(f"token_ids: the vocabulary's ids are below {self.encoder.size}")
        try:
            return self.encoder.decode(ids)
        except KeyError:
            raise InvalidTextError("token_ids: one of them is not in the vocabulary") from None


def _amend(ids: Ids, place: int, token_id: int | None, flag: object, override: bool | None) -> None:
    """Add or remove BOS or EOS. A file's flag can only add, as engines keep what the post-processor adds."""
    if token_id is not None and override is False and token_id in ids:
        ids.remove(token_id)
    elif token_id is not None and token_id not in ids and (override or (override is None and flag is True)):
        ids.insert(place, token_id)
