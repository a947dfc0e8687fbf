"""Keyed stand-ins. The key is random, and never leaves the process."""

import secrets
from collections.abc import Iterable
from hashlib import blake2b
from typing import NewType

PrefixState = NewType("PrefixState", bytes)
"""A whole prefix. Its first 31 bits replace the prefix's last token, and the rest stay secret.

It ends with the state in which its chain began, which is its salt's root or a made-up one.
"""

_STATE_BYTES = 20
_ROOT_BYTES = 16


class Secret:
    """A random key, and the stand-ins that are made with it."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def digest(self, purpose: bytes, value: bytes, size: int = _STATE_BYTES) -> bytes:
        return blake2b(value, digest_size=size, key=self._key, person=purpose).digest()

    def root(self, salt: str | None) -> PrefixState:
        """Return the state of the empty prefix under a salt."""
        return PrefixState(self.digest(b"root", (salt or "").encode("utf-8", "surrogatepass"), _ROOT_BYTES))

    def after_unknown(self, engine_hash: int) -> PrefixState:
        """Make up a state for a prefix of which only the engine's hash is known."""
        return PrefixState(self.digest(b"unknown", engine_hash.to_bytes(8), _ROOT_BYTES))

    def engine_hash(self, engine_hash: int) -> int:
        return int.from_bytes(self.digest(b"hash", engine_hash.to_bytes(8), 8))

    def label(self, text: str, adapter: str | None, root: PrefixState) -> str:
        """Replace a salt or a media id, which events do not always tell apart. A leading `adapter:` stays."""
        prefix = f"{adapter}:" if adapter and text.startswith(f"{adapter}:") else ""
        rest = text.removeprefix(prefix).encode("utf-8", "surrogatepass")
        return prefix + (self.digest(b"label", root + rest, 12).hex() if rest else "")


def root_of(state: PrefixState) -> PrefixState:
    return PrefixState(state[-_ROOT_BYTES:])


def chain(state: PrefixState, tokens: Iterable[int]) -> list[PrefixState]:
    """The state after each token."""
    root = root_of(state)
    return [
        state := PrefixState(blake2b(state + token.to_bytes(4), digest_size=_STATE_BYTES).digest() + root)
        for token in tokens
    ]


def stand_ins(states: Iterable[PrefixState]) -> list[int]:
    return [int.from_bytes(state[:4]) >> 1 for state in states]
