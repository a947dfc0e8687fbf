"""The two protocols that a sidecar speaks: llm-d's, and our own, which carries the whole request in msgpack.

Ours is a stream of calls, each answered before the next is sent, because in Python a new gRPC call costs
twice as much as a message on an open one. An error ends the stream with its status.
An empty reply to `encode` says that the text has too many tokens.
"""

from array import array
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import grpc
import msgspec

from kvindex.errors import (
    BusyError,
    EngineNeededError,
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    UnavailableError,
)
from kvindex.protos import ProtoService
from kvindex.tokenization.backend import ANY_LENGTH, Api, Encoded, Job, Media, ModelSpec, Rendering

LLMD = ProtoService("kvindex.tokenization.sidecar", "tokenization.binpb")
SERVICE, METHOD = "kvindex.tokenizer.v2.Tokenizer", "Calls"

MAX_MESSAGE_BYTES = 256 * 2**20

STATUS_OF: dict[type[TokenizationError], grpc.StatusCode] = {
    EngineNeededError: grpc.StatusCode.OUT_OF_RANGE,
    InvalidTextError: grpc.StatusCode.INVALID_ARGUMENT,
    NoTokenizerError: grpc.StatusCode.NOT_FOUND,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.FAILED_PRECONDITION,
}

Action = Literal["encode", "decode", "describe", "audit"]


class Call(msgspec.Struct, gc=False):
    """One call in our protocol.

    `data` is a JSON request or packed ids. The reply is UTF-8 for `decode`, and otherwise msgpack.
    """

    action: Action
    spec: ModelSpec
    data: bytes = b""
    at_start: bool = False
    api: Api | None = None
    profiles: str = ""
    """In hexadecimal, since a set of them is wider than msgpack's integers."""
    max_tokens: int = ANY_LENGTH

    @classmethod
    def to_encode(cls, spec: ModelSpec, job: Job) -> "Call":
        return cls(
            "encode", spec, job.body, api=job.api, profiles=hex(job.profiles), max_tokens=job.max_tokens
        )

    @property
    def job(self) -> Job:
        return Job(self.data, self.api, int(self.profiles, 16), self.max_tokens)


_ENCODED = msgspec.msgpack.Decoder(tuple[list[tuple[str, list[bytes], list[Media]]], Api, Any, Any, Any, Any])


def pack_encoded(encoded: Encoded) -> bytes:
    renderings, *rest = msgspec.structs.astuple(encoded)
    packed = [
        (hex(each.profiles), [ids.tobytes() for ids in each.prompts], each.media) for each in renderings
    ]
    return msgspec.msgpack.encode((packed, *rest))


def unpack_encoded(data: bytes) -> Encoded:
    packed, api, *rest = _ENCODED.decode(data)
    renderings = [
        Rendering(int(profiles, 16), [array("I", ids) for ids in prompts], media)
        for profiles, prompts, media in packed
    ]
    return Encoded(renderings, api, *rest)


def message_limits(max_bytes: int = 0) -> list[tuple[str, int]]:
    """Return gRPC's options for messages of MAX_MESSAGE_BYTES, or of `max_bytes` if that is more."""
    most = min(max(max_bytes, MAX_MESSAGE_BYTES), 2**31 - 1)
    return [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", most)]


def address(path: str) -> str:
    return f"unix://{quote(str(Path(path).absolute()))}"
