"""Commands, packed for the wire."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

import hiredis

Argument: TypeAlias = bytes | str | int
Reply: TypeAlias = Any


class Command(NamedTuple):
    key: bytes
    """The one key that it touches, which decides the node."""
    packed: bytes
    loader: bytes = b""
    """For a script: the command that teaches it to a server."""


def pack(*arguments: Argument) -> bytes:
    packed: bytes = hiredis.pack_command(arguments)  # type: ignore[arg-type]
    return packed


def command(name: str, key: bytes, *arguments: Argument) -> Command:
    return Command(key, pack(name, key, *arguments))


class Script:
    """A Lua file beside this one. Every call can safely be repeated, as it is after a lost reply."""

    def __init__(self, name: str) -> None:
        folder = files("kvindex.indexer.backends.redis")
        text = b"".join(folder.joinpath(f"{part}.lua").read_bytes() for part in ("format", name))
        self._digest = hashlib.sha1(text, usedforsecurity=False).hexdigest()
        self._loader = pack("SCRIPT", "LOAD", text)

    def __call__(self, key: bytes, *arguments: Argument) -> Command:
        return Command(key, pack("EVALSHA", self._digest, 1, key, *arguments), self._loader)


LEDGER = Script("ledger")


def pairs(flat: Sequence[bytes]) -> dict[bytes, bytes]:
    """The reply of HGETALL."""
    return dict(zip(flat[::2], flat[1::2], strict=True))
