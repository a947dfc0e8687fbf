"""Caches the ids of a chat's turns, which come back with each later request."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import TypeAlias

import numpy as np

from kvindex.errors import TooManyTokensError
from kvindex.tokenization import work
from kvindex.tokenization.backend import ANY_LENGTH, Ids
from kvindex.tokenization.encoders import AddedTokenSpec, Encoder
from kvindex.tokenization.windows import encode_within

_ENTRY_BYTES = 600
_MAX_SEGMENTS = 16_384
_LARGEST_SHARE = 16
"""One segment may take a sixteenth of the cache, so that a huge text does not empty it."""

_LONG_PART = 4096
_END_CHARS = 64

_Key: TypeAlias = tuple[bytes, int, str]
"""A digest of the encoders and any cache salt, the segment's length, and its end.

Hashing a text costs ten times as much as comparing it. So the whole text takes the place of its end only
if another segment has that key.
"""
_Entry: TypeAlias = tuple[str, tuple[bytes, ...]]
"""A segment, and the ids of each encoder. Encoders that agree share one object."""


def is_safe_marker(token: AddedTokenSpec, added: Sequence[AddedTokenSpec]) -> bool:
    """Whether cutting a text before each occurrence of the token leaves its ids unchanged.

    An encoder cuts there itself, provided that the token always matches, takes nothing from its left,
    and cannot overlap another. It stays attached to what follows, since what an encoder does at the
    start of a text differs from what it does after a token.
    """
    text = token.text
    if token.normalized or token.lstrip or text[0].isspace() or any(other.single_word for other in added):
        return False
    beginnings = tuple(text[:end] for end in range(1, len(text)))
    return not any(
        other.text.endswith(beginnings) or (text in other.text and other != token) for other in added
    )


def choose_marker(pipelines: Sequence[Sequence[AddedTokenSpec]], sample: str) -> str | None:
    """Find the token that frames a chat's turns: a sample's most frequent that is safe in each pipeline."""
    frequent = sorted((t for t in pipelines[0] if t.text in sample), key=lambda t: -sample.count(t.text))
    return next(
        (t.text for t in frequent if all(t in added and is_safe_marker(t, added) for added in pipelines)),
        None,
    )


class SegmentCache:
    """The ids of the most recently used segments of text. Safe to share between threads and vocabularies."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def encode(
        self,
        encoders: Sequence[Encoder],
        marker: str | None,
        parts: list[str],
        salt: str | None = None,
        max_tokens: int = ANY_LENGTH,
    ) -> list[Ids]:
        """Return what each encoder's `encode` would give for the parts joined, or give up past `max_tokens`.

        Salts share nothing, since a quick answer would tell that someone else has sent the same text.
        """
        digest = encoders[0].digest
        if salt or len(encoders) > 1:
            digest = hashlib.sha256(repr(([each.digest for each in encoders], salt)).encode()).digest()
        texts = list(filter(None, _segments(parts, marker) if marker else ["".join(parts)]))
        found = self._find(digest, texts)
        if texts and not any(found):
            return self._encode_together(encoders, marker, digest, texts, max_tokens)
        runs: list[list[bytes | Ids]] = [[] for _ in encoders]
        start, room = 0, max_tokens
        for is_known, run in groupby(found, bool):
            known = list(run)
            if is_known:
                for column, pieces in zip(zip(*known, strict=True), runs, strict=True):
                    pieces += column
                room -= sum(map(len, runs[0][-len(known) :])) // 4
            else:
                work.check()
                new = self._encode_together(encoders, marker, digest, texts[start : start + len(known)], room)
                for pieces, ids in zip(runs, new, strict=True):
                    pieces.append(ids)
                room -= len(new[0])
            if room < 0:
                raise TooManyTokensError
            start += len(known)
        return [array("I", b"".join(pieces)) for pieces in runs]

    def _find(self, digest: bytes, texts: list[str]) -> list[tuple[bytes, ...]]:
        """Return each text's ids by encoder, or an empty tuple."""
        found: list[tuple[bytes, ...]] = []
        get, touch = self._entries.get, self._entries.move_to_end
        with self._lock:
            for text in texts:
                if entry := get(key := (digest, len(text), text[-_END_CHARS:])):
                    touch(key)
                    if entry[0] != text and (entry := get(key := (digest, len(text), text))):
                        touch(key)
                found.append(entry[1] if entry else ())
        return found

    def _encode_together(
        self,
        encoders: Sequence[Encoder],
        marker: str | None,
        digest: bytes,
        texts: list[str],
        max_tokens: int,
    ) -> list[Ids]:
        """Encode and remember segments in one call, at half the cost. The marker's id shows where to cut."""
        whole = "".join(texts)
        results = [encode_within(encoder, whole, max_tokens) for encoder in encoders]
        columns = []
        for encoder, ids in zip(encoders, results, strict=True):
            cuts = []
            if marker and len(texts) > 1:
                places = np.flatnonzero(np.frombuffer(ids, np.uint32) == encoder.token_id(marker)).tolist()
                counts: list[int] = [text.startswith(marker) for text in texts]
                if sum(counts) != len(places):  # Usually each has just that one, and need not be searched.
                    counts = [text.count(marker) for text in texts]
                *markers_before, total = accumulate(counts)
                if len(places) != total:  # Other text gave that id, as it can for the unknown token.
                    return results
                cuts = [places[count] for count in markers_before]
            view = memoryview(ids)
            columns.append([view[start:end] for start, end in pairwise([0, *cuts, len(ids)])])
        with self._lock:
            for text, views in zip(texts, zip(*columns, strict=True), strict=True):
                self._remember(digest, text, views)
        return results

    def _remember(self, digest: bytes, text: str, views: tuple[memoryview, ...]) -> None:
        size, key = _size(text, views[0].nbytes), (digest, len(text), text[-_END_CHARS:])
        if (other := self._entries.get(key)) and other[0] != text:
            key = (digest, len(text), text)
        if size * _LARGEST_SHARE > self._max_bytes or key in self._entries:
            return
        first = views[0].tobytes()
        packed: tuple[bytes, ...] = (first,)
        if len(views) > 1:
            packed += tuple(first if view == views[0] else view.tobytes() for view in views[1:])
            size = _size(text, _id_bytes(packed))
        self._entries[key] = text, packed
        self.bytes += size
        while self.bytes > self._max_bytes:
            _, (oldest, packed) = self._entries.popitem(last=False)
            self.bytes -= _size(oldest, _id_bytes(packed))


def _id_bytes(packed: tuple[bytes, ...]) -> int:
    first = packed[0]
    return (
        len(first)
        if len(packed) == 1
        else len(first) + sum(len(each) for each in packed if each is not first)
    )


def _segments(parts: list[str], marker: str) -> list[str]:
    """The text, cut before markers. Any cut may be left out, so a part that is one turn is not searched."""
    segments: list[str] = []
    current: list[str] = []
    for part in parts:
        if len(part) < _LONG_PART and part.startswith(marker):
            segments.append("".join(current))
            current = [part]
            continue
        first, *rest = part.split(marker, _MAX_SEGMENTS)
        current.append(first)
        for piece in rest:
            segments.append("".join(current))
            current = [marker, piece]
    return [*segments, "".join(current)]


def _size(text: str, id_bytes: int) -> int:
    """Return an entry's bytes, with the UTF-8 copy that Python may attach to text that is not ASCII."""
    return _ENTRY_BYTES + len(text) * (1 if text.isascii() else 6) + id_bytes
