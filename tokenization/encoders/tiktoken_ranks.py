"""Reads a tiktoken vocabulary, as the Kimi models ship it."""

import ast
import base64
import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN, Ids
from kvindex.tokenization.encoders.base import AddedTokenSpec, as_ids
from kvindex.tokenization.files import ModelFiles, read_text

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = "|".join(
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


class TiktokenEncoder:
    """A tiktoken vocabulary, used as the model's own tokenizer class uses it."""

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
        names |= {token_id: token["content"] for token_id, token in files.added_tokens().items()}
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
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            for piece in _cut_long_runs(chunk) if _may_have_long_run(chunk) else [chunk]:
                yield [piece]

    def encode(self, text: str) -> Ids:
        return as_ids(self._encoding.encode_to_numpy(text, allowed_special="all"))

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
    return KIMI_PATTERN


def _constant(node: ast.expr) -> str:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(glue)), attr="join"), args=[parts]):
            return glue.join(ast.literal_eval(parts))
    return str(ast.literal_eval(node))
