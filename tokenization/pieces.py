"""Reads a SentencePiece model's pieces, and derives merges from them as transformers does."""

from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from kvindex.errors import NoTokenizerError

_PIECES, _TEXT, _KIND = 1, 1, 3
"""Field numbers: of a model's pieces, and of a piece's text and kind."""
_CONTROL, _USER_DEFINED = 3, 4


class Pieces(NamedTuple):
    """A `tokenizer.model`, in the terms of `tokenizer.json`."""

    vocab: dict[str, int]
    merges: list[tuple[str, str]]
    added_tokens: list[dict[str, Any]]


def read_pieces(path: Path) -> Pieces:
    try:
        pieces = [dict(_fields(data)) for number, data in _fields(path.read_bytes()) if number == _PIECES]
        texts = [piece[_TEXT].decode() for piece in pieces]
    except OSError as error:
        raise NoTokenizerError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        texts = []
    if not texts:
        raise NoTokenizerError(f"{path} is not a SentencePiece model")
    vocab = {text: i for i, text in enumerate(texts)}
    cuts = ((text[:i], text[i:]) for text in vocab for i in range(1, len(text)))
    added_tokens = [
        {"content": text, "normalized": False, "special": piece[_KIND] == _CONTROL}
        for text, piece in zip(texts, pieces, strict=True)
        if piece.get(_KIND) in (_CONTROL, _USER_DEFINED)
    ]
    return Pieces(vocab, [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab], added_tokens)


def _fields(data: bytes) -> list[tuple[int, Any]]:
    """Return a protobuf message's fields by number. To a message with no fields, all are unknown."""
    fields = UnknownFieldSet(Empty.FromString(data))
    return [(fields[i].field_number, fields[i].data) for i in range(len(fields))]
