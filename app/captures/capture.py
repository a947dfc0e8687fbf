"""The lines of capture files: engine messages, queries and picks. docs/captures.md defines the format."""

from collections.abc import Container, Iterator
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec

from kvindex.app.captures.lines import JOINED_CUT, Opener, read_lines
from kvindex.errors import CaptureError, CutOffError
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.scoring.types import MediaItem

FORMAT_VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Meta(msgspec.Struct, tag="meta"):
    """The line that opens a capture, and says how its engines were set up."""

    format: int = FORMAT_VERSION
    model: str | None = None
    started: float | None = None
    settings: dict[str, Any] | None = None
    chat_template: Any = None
    """Text. Anything else is ignored."""
    anonymized: bool | None = None
    has_end: bool | None = None
    """Whether its writer closes the file with an `end` line."""
    recording: str | None = None
    """A name that the rotated files of one run share. If they are anonymized, so is their key."""
    leased: bool | None = None
    """Whether its replica had a shared store, and so recorded only the streams that it wrote there."""

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str):
            self.chat_template = None


class _Timed(msgspec.Struct, kw_only=True, gc=False):
    """A line with a time, in seconds from the capture's start."""

    t: float = 0.0


class MessageLine(_Timed, tag="message"):
    """One message from an engine, with its payload as it came."""

    seq: _Count
    payload: bytes
    topic: str = ""
    pod: str | None = None
    model: str | None = None
    replayed: bool | None = None
    default_rank: _Count | None = None
    """That of a batch which names none, if it is not 0."""

    def __post_init__(self) -> None:
        if self.seq >= 2**64:
            raise ValueError("seq does not fit in 64 bits")


class RecordedRequest(msgspec.Struct, omit_defaults=True):
    """The fields of a recorded request that change the engine's hit."""

    model: str | None = None
    lora: str | None = None
    cache_salt: str | None = None
    mm_items: list[MediaItem] | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None


class QueryLine(_Timed, tag="query"):
    """A request that a pod served, with the engine's own count of cached tokens."""

    pod: str
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
    cached_tokens: _Count
    request: RecordedRequest = msgspec.field(default_factory=RecordedRequest)
    dp_rank: _Count | None = None


class PickLine(_Timed, tag="pick"):
    """A request that was sent to a pod, with what the index then saw there. It holds no prompt."""

    pod: str
    model: str
    prompt_tokens: _Count
    cached_tokens: _Count
    claimed_tokens: _Count = 0
    dp_rank: _Count = 0
    by_caller: bool | None = None
    """Whether the caller chose the pod, and only claimed it."""


class StreamLine(_Timed, tag="stream"):
    """A stream's connection came up or went down."""

    pod: str
    event: Literal["up", "down"]
    dp_rank: _Count | None = None


class RejectedLine(_Timed, tag="rejected"):
    """A message that could not be kept as it came: one with the wrong frames, say."""

    reason: RejectReason
    pod: str | None = None
    model: str | None = None
    seq: _Count | None = None
    default_rank: _Count | None = None


class DroppedLine(_Timed, tag="dropped"):
    """A stream lost its blocks without a message to show it: it restarted as `model`, or was forgotten."""

    pod: str
    dp_rank: _Count = 0
    model: str | None = None


class OmittedLine(_Timed, tag="omitted"):
    """The recording has had to leave out this many lines, just before."""

    messages: _Count = 0
    picks: _Count = 0


class EndLine(_Timed, tag="end"):
    """The line that closes a complete capture."""


class _Typed(msgspec.Struct):
    """Any line, of which only the type is read."""

    type: str


TimedLine: TypeAlias = MessageLine | QueryLine | PickLine | StreamLine | RejectedLine | DroppedLine
Line: TypeAlias = Meta | EndLine | OmittedLine | TimedLine

_TYPE = msgspec.json.Decoder(_Typed)
_RECORD: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
_TYPES = {kind.__struct_config__.tag for kind in get_args(Line)}
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_RECORDERS_TYPES = frozenset(["pick", "rejected", "dropped", "omitted", "end"])
_RECORDERS_MARKS = frozenset(["replayed", "default_rank", "anonymized", "has_end", "recording", "leased"])
"""Version 1 let other writers use these names in ways of their own, and they change no answer."""
_META_START = b'{"type":"meta",'
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


def encode_line(record: Line) -> bytes:
    fields = {name: value for name, value in msgspec.structs.asdict(record).items() if value is not None}
    time = {"t": fields["t"]} if "t" in fields else {}
    return msgspec.json.encode({"type": record.__struct_config__.tag} | time | fields) + b"\n"


def read_capture(path: Path, opener: Opener = FileIO) -> Iterator[tuple[int, Line]]:
    """Yield each record with its line number, without holding the file in memory.

    Raises CaptureError. If its writer did not finish it, that is a CutOffError, after the last whole record.
    """
    number, is_empty, awaits_end = 0, True, False
    joint = 0
    for number, line in read_lines(path, opener):
        try:
            record = _RECORD.decode(line)
        except _UNREADABLE as error:
            if (mended := _joined_meta(line) if awaits_end else _without_marks(line)) is None:
                known = _TYPES if awaits_end else _TYPES - _RECORDERS_TYPES
                _pass_unknown(f"{path}, line {number}", line, error, known)
                continue
            record = mended
        if isinstance(record, Meta):
            if record.format != FORMAT_VERSION:
                raise CaptureError(f"{path} has format {record.format}; this kvindex reads {FORMAT_VERSION}")
            joint = joint or (number if awaits_end else 0)
            awaits_end = bool(record.has_end)
        elif isinstance(record, EndLine):
            awaits_end = False
        is_empty = False
        yield number, record
    if is_empty:
        raise CaptureError(f"{path} holds no meta, message or query line")
    if awaits_end:
        raise CutOffError(f"{path}, line {number + 1}: the file is cut off")
    if joint:
        raise CutOffError(f"{path}, line {joint}: {JOINED_CUT}")


def is_meta_line(line: bytes) -> bool:
    """Tell whether a line is of the kind that opens a capture."""
    try:
        return isinstance(_RECORD.decode(line), Meta)
    except _UNREADABLE:
        return False


def _joined_meta(line: bytes) -> Meta | None:
    """Find the start of a file that was joined to one which ends within a line."""
    try:
        record = _RECORD.decode(line[max(line.rfind(_META_START), 0) :])
    except _UNREADABLE:
        return None
    return record if isinstance(record, Meta) else None


def _without_marks(line: bytes) -> Line | None:
    try:
        fields = {name: value for name, value in _FIELDS.decode(line).items() if name not in _RECORDERS_MARKS}
        return _RECORD.decode(msgspec.json.encode(fields))
    except _UNREADABLE:
        return None


def _pass_unknown(place: str, line: bytes, error: Exception, known: Container[str]) -> None:
    """Let a line pass if it is only of a type that we do not know, and otherwise raise its fault."""
    try:
        if _TYPE.decode(line).type not in known:
            return
    except msgspec.ValidationError:
        pass
    except _UNREADABLE as syntax_error:
        if line.lstrip().startswith(b"{") and not line.endswith(b"\n"):  # The last line, begun but not ended.
            raise CutOffError(f"{place}: the file is cut off") from None
        error = syntax_error
    raise CaptureError(f"{place}: {error}") from None
