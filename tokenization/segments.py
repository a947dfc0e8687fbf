"""Caches the ids of a chat's turns, which come back with each later request."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, compress, groupby
from typing import TypeAlias

import numpy as np

from kvindex.tokenization.backend import Ids
from kvindex.tokenization.encoders import AddedTokenSpec, Encoder

_ENTRY_BYTES = 250
_MAX_SEGMENTS = 16_384
_LARGEST_SHARE = 16
"""One segment may take a sixteenth of the cache, so that a huge text does not empty it."""

_LONG_PART = 4096

_Key: TypeAlias = tuple[bytes, str]
"""A digest of the vocabulary and any cache salt, and the segment's text."""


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


def choose_marker(added: Sequence[AddedTokenSpec], sample: str) -> str | None:
    """The safe token that is most frequent in a sample chat, which is the one that frames its turns."""
    frequent = sorted((token for token in added if token.text in sample), key=lambda t: -sample.count(t.text))
    return next((token.text for token in frequent if is_safe_marker(token, added)), None)


class SegmentCache:
    """The ids of the most recently used segments of text. Safe to share between threads and vocabularies."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[_Key, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def append_ids(
        self, ids: Ids, encoder: Encoder, marker: str | None, parts: list[str], salt: str | None = None
    ) -> None:
        """Extend `ids` by what `encoder.encode` would give for the parts joined.

        Salts share nothing, since a quick answer would tell that someone else has sent the same text.
        """
        digest = hashlib.sha256(encoder.digest + salt.encode()).digest() if salt else encoder.digest
        entries = self._entries
        keys = [(digest, text) for text in (_segments(parts, marker) if marker else ["".join(parts)]) if text]
        with self._lock:
            found = list(map(entries.get, keys))
            for key in compress(keys, found):
                entries.move_to_end(key)
        start = 0
        for is_known, run in groupby(found, bool):
            packed = list(run)
            if is_known:
                ids.frombytes(b"".join(filter(None, packed)))
            else:
                ids += self._encode_together(encoder, marker, keys[start : start + len(packed)])
            start += len(packed)

    def _encode_together(self, encoder: Encoder, marker: str | None, keys: list[_Key]) -> Ids:
        """Encode and remember segments in one call, at half the cost. The marker's id shows where to cut."""
        ids, cuts = encoder.encode("".join([text for _, text in keys])), []
        if marker and len(keys) > 1:
            places = np.flatnonzero(np.frombuffer(ids, np.uint32) == encoder.token_id(marker)).tolist()
            *markers_before, total = accumulate(text.count(marker) for _, text in keys)
            if len(places) != total:  # Other text gave that id, as it can for the unknown token.
                return ids
            cuts = [places[count] for count in markers_before]
        with self._lock, memoryview(ids) as view:
            for key, start, end in zip(keys, [0, *cuts], [*cuts, len(ids)], strict=True):
                self._remember(key, view[start:end])
        return ids

    def _remember(self, key: _Key, ids: memoryview) -> None:
        size = _size(key, ids.nbytes)
        if size * _LARGEST_SHARE > self._max_bytes or key in self._entries:
            return
        self._entries[key] = ids.tobytes()
        self.bytes += size
        while self.bytes > self._max_bytes:
            oldest, packed = self._entries.popitem(last=False)
            self.bytes -= _size(oldest, len(packed))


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


def _size(key: _Key, id_bytes: int) -> int:
    """Return an entry's bytes, with the UTF-8 copy that Python may attach to text that is not ASCII."""
    text = key[1]
    return _ENTRY_BYTES + len(text) * (1 if text.isascii() else 6) + id_bytes
