"""Loads one model's tokenizer from its folder."""

import hashlib
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from kvindex.errors import InvalidTextError, NoTokenizerError, TooManyTokensError
from kvindex.tokenization import work
from kvindex.tokenization.apis.fields import TextRequest
from kvindex.tokenization.backend import ANY_LENGTH, Ids, ModelSpec
from kvindex.tokenization.chat.template import ChatRenderer
from kvindex.tokenization.encoders import Encoder, open_encoders
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.profiles import ALL, BOS_BY_FLAG, FILE_PIPELINE, SGLANG, VLLM, Choices, Profiles
from kvindex.tokenization.segments import SegmentCache, choose_marker

_T = TypeVar("_T")

_BOS_BY_DEFAULT = re.compile(r"(Llama|CodeLlama|Gemma)Tokenizer(Fast)?|CohereTokenizerFast")
"""The classes that added BOS before transformers 5, unless a flag forbade it. SGLang still does so."""


class Wrapping(NamedTuple):
    """What `add_special_tokens` puts round a text."""

    before: Ids
    after: Ids


class ModelTokenizer:
    """One model's vocabulary and chat templates, loaded and ready. Safe to share between threads."""

    def __init__(self, folder: Path, spec: ModelSpec, cache: SegmentCache) -> None:
        """Load the files, and run none of the model's code. Raises NoTokenizerError."""
        self.folder = folder
        files = ModelFiles(folder)
        self.attention = files.attention
        self.encoders = open_encoders(files)
        """One for each pipeline that an engine may have, with the profiles that have it."""
        self.encoder = encoder = self.encoders[0][1]
        """That of the files' own pipeline."""
        self.chat = ChatRenderer(files, spec)
        sample = self.chat.sample("user", "assistant", "user", "assistant", "user")
        self.marker = choose_marker([each.added for _, each in self.encoders], sample)
        self.turn_token = encoder.token_id(self.marker) if self.marker else None
        self._cache = cache

        own = {name: encoder.token_id(text) for name, text in files.special_tokens.items()}
        bos_id, eos_id = own.get("bos_token"), own.get("eos_token")
        self.bos_id = next(iter(files.listed_ids("bos_token_id")), None) if bos_id is None else bos_id
        self.eos_ids = sorted({*files.listed_ids("eos_token_id"), *([] if eos_id is None else [eos_id])})

        if spec.add_bos_token and self.bos_id is None:
            raise NoTokenizerError("add_bos_token is set, but its files name no BOS token")
        self.wrappings: list[tuple[Profiles, Wrapping]] = []
        """The different ones, each with the profiles that have it. The first guess is first."""
        for profiles, wrapping in _wrappings(files, encoder, own | {"bos_token": self.bos_id}):
            _amend(wrapping.before, 0, self.bos_id, spec.add_bos_token)
            _amend(wrapping.after, len(wrapping.after), eos_id, spec.add_eos_token)
            alike = next((i for i, (_, other) in enumerate(self.wrappings) if other == wrapping), None)
            if alike is None:
                self.wrappings.append((profiles, wrapping))
            else:
                self.wrappings[alike] = (self.wrappings[alike][0] | profiles, wrapping)
        self.before, self.after = self.wrappings[0][1]

        pipelines = [(profiles, each.digest) for profiles, each in self.encoders]
        deciding = (pipelines, self.wrappings, self.marker, self.bos_id, self.chat.essence)
        self.fingerprint = hashlib.sha256(repr(deciding).encode()).hexdigest()[:32]
        """A digest of all that decides the ids, in every profile."""

    def encode(
        self,
        request: TextRequest,
        choices: Choices | None = None,
        *,
        trusted: bool = False,
        max_tokens: int = ANY_LENGTH,
    ) -> Ids:
        """Tokenize a request for one prompt. With no `choices`, the first guess applies."""
        choices = choices or Choices()
        parts = [request.text] if request.messages is None else self.chat.render(request, trusted=trusted)
        return self.encode_text(parts, choices, request.adds_special_tokens, request.cache_salt, max_tokens)

    def encode_text(
        self,
        parts: list[str],
        choices: Choices,
        adds_special_tokens: bool,
        salt: str | None,
        max_tokens: int = ANY_LENGTH,
    ) -> Ids:
        """Tokenize the parts as one text. The pipeline is asked for only if the text tells them apart.

        Raises TooManyTokensError as soon as the text has passed `max_tokens`.
        """
        possible = self.encoders
        if len(possible) > 1:
            possible = [each for each in possible if each[0] & choices.profiles]
        encoders = [encoder for _, encoder in possible]
        try:
            chunks = iter(self.encoder.chunks(parts))
            results = self._cache.encode(encoders, self.marker, next(chunks), salt, max_tokens)
            for chunk in chunks:
                work.check()
                if (room := max_tokens - len(results[0])) < 0:
                    raise TooManyTokensError
                added = self._cache.encode(encoders, self.marker, chunk, salt, room)
                for ids, more in zip(results, added, strict=True):
                    ids.extend(more)
        except (UnicodeError, TypeError):
            raise InvalidTextError("messages: they render to text that is not valid Unicode") from None
        ids = results[0]
        if len(results) > 1:
            ids = _choose([(each[0], ids) for each, ids in zip(possible, results, strict=True)], choices)
        if adds_special_tokens:
            before, after = self.wrapping(choices)
            ids[:0] = before
            ids += after
        if len(ids) > max_tokens:
            raise TooManyTokensError
        return ids

    def wrapping(self, choices: Choices) -> Wrapping:
        return _choose(self.wrappings, choices) if len(self.wrappings) > 1 else self.wrappings[0][1]

    def decode(self, ids: Ids) -> str:
        if ids and np.frombuffer(ids, np.uint32).max() >= self.encoder.size:
            raise InvalidTextError(f"token_ids: the vocabulary's ids are below {self.encoder.size}")
        try:
            return self.encoder.decode(ids)
        except KeyError:
            raise InvalidTextError("token_ids: one of them is not in the vocabulary") from None


def _choose(options: list[tuple[Profiles, _T]], choices: Choices) -> _T:
    """Return the first guess's value, and keep the profiles whose value equals it."""
    first_guess = choices.profiles & -choices.profiles
    value = next(value for profiles, value in options if profiles & first_guess)
    choices.among(sum(profiles for profiles, other in options if other is value or other == value))
    return value


def _wrappings(
    files: ModelFiles, encoder: Encoder, ids: dict[str, int | None]
) -> Iterator[tuple[Profiles, Wrapping]]:
    """Yield what each profile's loader puts round a text, given the ids of the special tokens."""
    config, picked = files.tokenizer_config, files.classes.picked
    bos_id, eos_id = ids.get("bos_token"), ids.get("eos_token")
    has_json = (files.folder / "tokenizer.json").exists()

    def only(*tokens: int | None) -> Wrapping:
        return Wrapping(*(array("I", [] if token is None else [token]) for token in tokens))

    def by_post_processor() -> Wrapping:
        if not has_json and picked in ("Bert", "MPNet", "Roberta"):
            return only(ids.get("cls_token"), ids.get("sep_token"))
        return Wrapping(*encoder.wrapping())

    def by_flags() -> Wrapping:
        """A flag can only add, as engines keep what the post-processor adds."""
        wrapping = by_post_processor()
        _amend(wrapping.before, 0, bos_id, config.get("add_bos_token") is True or None)
        _amend(wrapping.after, len(wrapping.after), eos_id, config.get("add_eos_token") is True or None)
        return wrapping

    yield BOS_BY_FLAG & VLLM, by_flags()
    adds_bos = _BOS_BY_DEFAULT.fullmatch(files.classes.full_name) and config.get("add_bos_token") is not False
    yield BOS_BY_FLAG & SGLANG, only(bos_id, None) if adds_bos else by_flags()
    unflagged = ALL & ~BOS_BY_FLAG
    yield unflagged & FILE_PIPELINE, by_post_processor() if has_json else by_flags()
    if not has_json:  # Only beside a `tokenizer.json` does transformers ignore the flags.
        yield unflagged & ~FILE_PIPELINE, by_flags()
    else:  # This one class drops the file's post-processor.
        yield unflagged & ~FILE_PIPELINE, only(None, None) if picked == "GPTNeoX" else by_post_processor()


def _amend(ids: Ids, place: int, token_id: int | None, is_wanted: bool | None) -> None:
    """Add or remove BOS or EOS. None leaves it as it is."""
    if token_id is not None and is_wanted is False and token_id in ids:
        ids.remove(token_id)
    elif token_id is not None and is_wanted and token_id not in ids:
        ids.insert(place, token_id)
