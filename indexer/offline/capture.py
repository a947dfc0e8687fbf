"""Reading capture files: JSON Lines of engine messages and queries. docs/captures.md defines the format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from indexer.errors import CaptureError
from indexer.offline.lines import read_lines
from indexer.scoring.types import MediaItem

FORMAT_VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Meta(msgspec.Struct):
    format: int = FORMAT_VERSION
    model: str | None = None
    started: float | None = None
    settings: dict[str, Any] | None = None


class Message(msgspec.Struct):
    seq: _Count
    payload: bytes
    t: float = 0.0
    topic: str = ""
    pod: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        if self.seq >= 2**64:
            raise ValueError("seq does not fit in 64 bits")


class Request(msgspec.Struct):
    """The fields of a recorded request that change the engine's hit."""

    model: str | None = None
    lora: str | None = None
    cache_salt: str | None = None
    mm_items: list[MediaItem] | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None


class RecordedQuery(msgspec.Struct):
    pod: str
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
    cached_tokens: _Count
    request: Request = msgspec.field(default_factory=Request)
    t: float = 0.0
    dp_rank: _Count | None = None


class Connection(msgspec.Struct):
    pod: str
    event: Literal["up", "down"]
    t: float = 0.0
    dp_rank: _Count | None = None


class _Typed(msgspec.Struct):
    type: str


Record: TypeAlias = Meta | Message | RecordedQuery | Connection

_TYPE = msgspec.json.Decoder(_Typed)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "meta": msgspec.json.Decoder(Meta),
    "message": msgspec.json.Decoder(Message),
    "query": msgspec.json.Decoder(RecordedQuery),
    "stream": msgspec.json.Decoder(Connection),
}


def read_capture(path: Path) -> Iterator[tuple[int, Record]]:
    """Each record with its line number, without holding the file in memory. Raises CaptureError."""
    is_empty = True
    for number, line in read_lines(path):
        try:
            decoder = _DECODERS.get(_TYPE.decode(line).type)
            record = decoder.decode(line) if decoder else None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CaptureError(f"{path}, line {number}: {error}") from None
        if isinstance(record, Meta) and record.format != FORMAT_VERSION:
            raise CaptureError(f"{path} has format {record.format}; this kvindex reads {FORMAT_VERSION}")
        if record is not None:
            is_empty = False
            yield number, record
    if is_empty:
        raise CaptureError(f"{path} holds no meta, message or query line")
