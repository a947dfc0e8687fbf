"""Turns text into ids, with the tokenizers library or, for the Kimi models, with tiktoken."""

import ast
import base64
import hashlib
import re
import threading
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN, Ids
from kvindex.tokenization.classes import Pipeline
from kvindex.tokenization.files import ModelFiles, read_text
from kvindex.tokenization.library import ReadyTokenizer, make_ready
from kvindex.tokenization.profiles import ALL, Profiles
from kvindex.tokenization.vocabulary import Vocabulary

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_RESERVED_TOKENS = 256
_CHUNK_CHARS = 400_000
_RUN_CHARS = 25_000
_RUN = re.compile(rf"\s{{1,{_RUN_CHARS}}}|\S{{1,{_RUN_CHARS}}}")


class AddedTokenSpec(NamedTuple):
    """A token that is matched in the text before anything else is done."""

    text: str
    normalized: bool = False
    lstrip: bool = False
    single_word: bool = False


class Encoder(Protocol):
    """A vocabulary, which turns text into ids and back."""

    added: list[AddedTokenSpec]
    digest: bytes
    is_bpe: bool

    @property
    def size(self) -> int:
        """Every id is below this."""

    def chunks(self, parts: list[str]) -> Iterable[list[str]]:
        """Regroup a text's parts as the model's own tokenizer would encode them, usually in one go."""

    def encode(self, text: str) -> Ids:
        """Return a text's ids, with no BOS or EOS added."""

    def wrapping(self) -> tuple[Ids, Ids]:
        """What the vocabulary's own post-processor puts before and after a text."""

    def decode(self, ids: Ids) -> str: ...

    def token_id(self, token: str) -> int | None: ...


def open_encoders(files: ModelFiles) -> list[tuple[Profiles, Encoder]]:
    """Return an encoder for each pipeline, with the profiles that have it. The files' own is first."""
    folder = files.folder
    ranks = sorted([*folder.glob("tiktoken.model"), *folder.glob("*.tiktoken")])
    if ranks and not (folder / "tokenizer.json").exists():
        return [(ALL, TiktokenEncoder(files, ranks[0]))]
    vocabulary = Vocabulary(files)
    try:
        own = JsonEncoder(vocabulary, vocabulary.pipeline)
        (profiles, _), *others = vocabulary.pipelines()
    except ValueError as error:
        raise NoTokenizerError(f"{vocabulary.path} is broken: {error}") from None
    return [(profiles, own), *((some, JsonEncoder(vocabulary, other, own)) for some, other in others)]


def _as_ids(values: NDArray[Any]) -> Ids:
    """Convert an array of ids in one copy, which numpy makes without the GIL."""
    ids = array("I", [0]) * len(values)
    np.copyto(np.frombuffer(ids, np.uint32), values, "unsafe")
    return ids


class JsonEncoder:
    """A vocabulary behind one pipeline of the tokenizers library."""

    def __init__(self, vocabulary: Vocabulary, pipeline: Pipeline, own: "JsonEncoder | None" = None) -> None:
        """Build the files' own pipeline at once. Any other is given that `own`, and waits for its use."""
        self._splits_special = vocabulary.files.tokenizer_config.get("split_special_tokens") is True
        self.added = [
            AddedTokenSpec(text, flags["normalized"], flags["lstrip"], flags["single_word"])
            for text, flags in vocabulary.added_tokens(pipeline).items()
            if text and not (flags["special"] and self._splits_special)
        ]
        self.is_bpe = vocabulary.has_merges
        self._lock = threading.Lock()
        self._state: ReadyTokenizer | tuple[Vocabulary, Pipeline, JsonEncoder]
        if own:
            self._state = (vocabulary, pipeline, own)
            deciding = own.digest + repr(pipeline).encode()
        else:
            self._state = make_ready(vocabulary.build(pipeline), splits_special=self._splits_special)
            deciding = vocabulary.source
        deciding += repr((vocabulary.missing_tokens(pipeline), self._splits_special)).encode()
        self.digest: bytes = hashlib.sha256(deciding).digest()

    @property
    def _ready(self) -> ReadyTokenizer:
        if not isinstance(self._state, tuple):
            return self._state
        with self._lock:
            if isinstance(self._state, tuple):
                vocabulary, pipeline, own = self._state
                try:
                    self._state = make_ready(vocabulary.build(pipeline), splits_special=self._splits_special)
                except ValueError:  # The class does not fit the vocabulary, so no engine runs it.
                    self._state = own._ready
            return self._state

    @cached_property
    def size(self) -> int:
        return max(self._ready.shared.get_vocab_size(), max(self._ready.added_ids(), default=0) + 1)

    def chunks(self, parts: list[str]) -> Iterable[list[str]]:
        return (parts,)

    def encode(self, text: str) -> Ids:
        return _as_ids(self._ready.encode(text, add_special_tokens=False))

    def wrapping(self) -> tuple[Ids, Ids]:
        bare = self.encode("a")
        whole = _as_ids(self._ready.encode("a", add_special_tokens=True))
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def decode(self, ids: Ids) -> str:
        return self._ready.shared.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._ready.shared.token_to_id(token)


class TiktokenEncoder:
    """A tiktoken vocabulary, used as the model's own tokenizer class uses it."""

    is_bpe = True

    def __init__(self, files: ModelFiles, path: Path) -> None:
        try:
            import tiktoken
        except ImportError:
            raise NoTokenizerError(f"{path} needs the tiktoken package, which is not installed") from None
        source, pattern = read_text(path), _pattern(files)
        try:
            pairs = (line.split() for line in source.splitlines() if line.strip())
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError as error:
            raise NoTokenizerError(f"{path} is broken: {error}") from None
        if len(set(ranks.values())) < len(ranks) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise NoTokenizerError(f"{path} is broken: it repeats a rank or lacks a byte")
        names = {i: f"<|reserved_token_{i}|>" for i in range(len(ranks), len(ranks) + _RESERVED_TOKENS)}
        names |= {token_id: token["content"] for token_id, token in (files.listed_tokens or {}).items()}
        self._special = {name: token_id for token_id, name in names.items()}
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self._special
        )
        self.added = [AddedTokenSpec(name) for name in self._special]
        self.size: int = self._encoding.n_vocab
        self.digest = hashlib.sha256(repr((source, pattern, names)).encode()).digest()

    def chunks(self, parts: list[str]) -> Iterable[list[str]]:
        """Cut long texts, and long runs with or without whitespace, where the model's class does."""
        text = "".join(parts)
        for start in range(0, len(text) or 1, _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            for piece in _cut_long_runs(chunk) if _may_have_long_run(chunk) else [chunk]:
                yield [piece]

    def encode(self, text: str) -> Ids:
        return _as_ids(self._encoding.encode_to_numpy(text, allowed_special="all"))

    def wrapping(self) -> tuple[Ids, Ids]:
        return array("I"), array("I")

    def decode(self, ids: Ids) -> str:
        return self._encoding.decode(ids)

    def token_id(self, token: str) -> int | None:
        return self._special.get(token)


def _may_have_long_run(text: str) -> bool:
    """Whether some window of half a long run's length is one run, as it must be if there is a long run."""
    half = _RUN_CHARS // 2
    return any(
        (run := _RUN.match(text, i, i + half)) and run.end() == i + half for i in range(0, len(text), half)
    )


def _cut_long_runs(text: str) -> Iterator[str]:
    start = 0
    for run in _RUN.finditer(text):
        end = run.end()
        if end < len(text) and text[end].isspace() == text[end - 1].isspace():
            yield text[start:end]
            start = end
    yield text[start:]


def _pattern(files: ModelFiles) -> str:
    """Find in the model's code the pattern that splits words, which the vocabulary file lacks."""
    for node in ast.walk(ast.parse(files.code())):
        match node:
            case ast.Assign(targets=[ast.Name(id="pat_str" | "PAT_STR")], value=value):
                try:
                    return _constant(value)
                except (ValueError, TypeError):
                    raise NoTokenizerError(f"its pat_str is not a constant; {ENGINE_CAN}") from None
    return _KIMI_PATTERN


def _constant(node: ast.expr) -> str:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(glue)), attr="join"), args=[parts]):
            return glue.join(ast.literal_eval(parts))
    return str(ast.literal_eval(node))
