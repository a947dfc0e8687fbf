"""Caching the ids of a chat's turns, which come back with each later request."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from tokenization.backend import Ids
from tokenization.encoders.base import Added, Encoder

_ENTRY_BYTES = 250
_MAX_SEGMENTS = 16_384
_LARGEST_SHARE = 16
"""One segment may take a sixteenth of the cache, so that a huge text does not empty it."""

_Key: TypeAlias = tuple[bytes, str, str]
"""The vocabulary's digest, the marker that starts the segment (or none), and the text after it."""


def is_safe_marker(token: Added, added: Sequence[Added]) -> bool:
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


def choose_marker(added: Sequence[Added], sample: str) -> str | None:
    """The safe token that is most frequent in a sample chat, which is the one that frames its turns."""
    frequent = sorted((token for token in added if token.text in sample), key=lambda t: -sample.count(t.text))
    return next((token.text for token in frequent if is_safe_marker(token, added)), None)


class SegmentCache:
    """Least recently used segments go first. Safe to share between threads and vocabularies."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[_Key, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def append_ids(self, ids: Ids, encoder: Encoder, marker: str | None, text: str) -> None:
        """Extend `ids` by what `encoder.encode(text)` would give."""
        first, *rest = text.split(marker, _MAX_SEGMENTS) if marker else [text]
        keys = [(encoder.digest, "", first), *((encoder.digest, marker or "", piece) for piece in rest)]
        with self._lock:
            found = [self._entries.get(key) for key in keys]
            for key, segment in zip(keys, found, strict=True):
                if segment is not None:
                    self._entries.move_to_end(key)
        for is_new, run in groupby(zip(keys, found, strict=True), lambda pair: pair[1] is None):
            if is_new:
                ids += self._encode_together(encoder, [key for key, _ in run])
            else:
                ids.frombytes(b"".join([segment or b"" for _, segment in run]))

    def _encode_together(self, encoder: Encoder, keys: list[_Key]) -> Ids:
        """One call for all costs half as much as one for each. The marker's id then shows where to cut."""
        ids, marker = encoder.encode("".join([part for key in keys for part in key[1:]])), keys[-1][1]
        starts = [] if keys[0][1] else [0]
        if marker:
            starts += np.flatnonzero(np.frombuffer(ids, np.uint32) == encoder.token_id(marker)).tolist()
        if len(starts) == len(keys):  # Not so if other text gave that id, as it can for the unknown token.
            with self._lock, memoryview(ids) as view:
                for key, start, end in zip(keys, starts, [*starts[1:], len(ids)], strict=True):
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


def _size(key: _Key, id_bytes: int) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + id_bytes
