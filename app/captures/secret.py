"""The key of an anonymizer, and the stand-ins that are made with it. It never leaves the process."""

import secrets
from hashlib import blake2b
from typing import NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvindex.indexer.buffers import EngineHashes, Keys

PrefixState = NewType("PrefixState", int)
"""A whole prefix, which is secret. The low 64 bits are its link, a hash of its tokens under a secret seed.

The high 64 are that seed: its salt's root, or a made-up one.
"""

_Words: TypeAlias = NDArray[np.uint64]
TokenIds: TypeAlias = _Words
_SIP_START = 0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573
_SHIFTS = {bits: (np.array(bits, np.uint64), np.array(64 - bits, np.uint64)) for bits in (13, 16, 17, 21, 32)}


class Secret:
    """A random key. Links are quick to chain but could be undone, so they show only through SipHash."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._sip_key = secrets.randbits(64), secrets.randbits(64)
        self._hash_mask = np.uint64(secrets.randbits(64))

    def digest(self, purpose: bytes, value: bytes, size: int = 20) -> bytes:
        return blake2b(value, digest_size=size, key=self._key, person=purpose).digest()

    def root(self, salt: str | None) -> PrefixState:
        """Return the state of the empty prefix under a salt."""
        return self.made_up(b"root", (salt or "").encode("utf-8", "surrogatepass"))

    def after_unknown(self, engine_hash: int) -> PrefixState:
        """Make up a state for a prefix of which only the engine's hash is known."""
        return self.made_up(b"unknown", engine_hash.to_bytes(8))

    def made_up(self, purpose: bytes, value: bytes) -> PrefixState:
        return PrefixState(int.from_bytes(2 * self.digest(purpose, value, 8)))

    def stand_ins(self, links: Keys, hashes: EngineHashes) -> tuple[TokenIds, list[int]]:
        """Return a token id for each link, and another hash for each of an engine's.

        The hash 0 stays, as some publishers mean by it that there is no parent.
        """
        given = np.frombuffer(hashes, np.uint64)
        words = np.concatenate([np.frombuffer(links, np.uint64), given ^ self._hash_mask])
        hidden = siphash(self._sip_key, words)
        return hidden[: len(links)] >> np.uint64(33), (hidden[len(links) :] * (given != 0)).tolist()

    def label(self, text: str, adapter: str | None, root: PrefixState) -> str:
        """Replace a salt or a media id, which events do not always tell apart. A leading `adapter:` stays."""
        prefix = f"{adapter}:" if adapter and text.startswith(f"{adapter}:") else ""
        rest = text.removeprefix(prefix).encode("utf-8", "surrogatepass")
        return prefix + (self.digest(b"label", root.to_bytes(16) + rest, 12).hex() if rest else "")


def siphash(key: tuple[int, int], words: _Words) -> _Words:
    """Return SipHash-1-3 of each word's 8 little-endian bytes. A call of hashlib for each is too slow."""
    starts = (start ^ half for start, half in zip(_SIP_START, 2 * key, strict=True))
    v0, v1, v2, v3 = (np.full(len(words), start, np.uint64) for start in starts)
    spare = np.empty_like(words)

    def rotate(lane: _Words, bits: int) -> None:
        left, right = _SHIFTS[bits]
        np.right_shift(lane, right, spare)
        lane <<= left
        lane |= spare

    def mix(total: _Words, lane: _Words, bits: int) -> None:
        total += lane
        rotate(lane, bits)
        lane ^= total

    def sip_round() -> None:
        mix(v0, v1, 13)
        rotate(v0, 32)
        mix(v2, v3, 16)
        mix(v0, v3, 21)
        mix(v2, v1, 17)
        rotate(v2, 32)

    for block in (words, np.uint64(8 << 56)):  # The last block holds the length.
        v3 ^= block
        sip_round()
        v0 ^= block
    v2 ^= np.uint64(0xFF)
    for _ in range(3):
        sip_round()
    return v0 ^ v1 ^ v2 ^ v3
