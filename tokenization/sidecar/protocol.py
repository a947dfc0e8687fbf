"""The two protocols that a sidecar speaks: llm-d's, and our own, which carries the whole request in msgpack.

Ours is a stream of calls, each answered before the next is sent, because in Python a new gRPC call costs
twice as much as a message on an open one. An error ends the stream with its status.
"""

from pathlib import Path
from typing import Literal
from urllib.parse import quote

import grpc
import msgspec

from kvindex.errors import (
    BusyError,
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    UnavailableError,
)
from kvindex.protos import ProtoService
from kvindex.tokenization.backend import ModelSpec

LLMD = ProtoService("kvindex.tokenization.sidecar", "tokenization.binpb")
SERVICE, METHOD = "kvindex.tokenizer.v1.Tokenizer", "Calls"

MESSAGE_LIMITS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", 256 * 2**20)]

STATUS_OF: dict[type[TokenizationError], grpc.StatusCode] = {
    InvalidTextError: grpc.StatusCode.INVALID_ARGUMENT,
    NoTokenizerError: grpc.StatusCode.NOT_FOUND,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.FAILED_PRECONDITION,
}

Action = Literal["encode", "decode", "describe", "audit"]


class Call(msgspec.Struct, gc=False):
    """One call in our protocol.

    `data` is a JSON request or packed ids. The reply is packed ids, UTF-8, or msgpack for the others.
    """

    action: Action
    spec: ModelSpec
    data: bytes = b""
    at_start: bool = False


def address(path: str) -> str:
    return f"unix://{quote(str(Path(path).absolute()))}"
