"""The reading of a gRPC call's message, within the budget and the limits that HTTP has."""

import asyncio
from collections.abc import MutableSequence
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from kvindex.budget import Allotment, BodyBudget
from kvindex.errors import OverloadedError, QueryError, TooLargeError, TooSlowError

CALL_BYTES = 65_536
"""The least that a call takes of the budget. It is what gRPC lets a caller send unasked."""
FLOW_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", CALL_BYTES)]
ARRIVAL_SECONDS = 120

_LOOK_SECONDS = 0.025
_PROMPT_LOOKS = 2
"""More than one, so that a pause of our own loop does not make every call seem slow."""
_STALLED_LOOKS = 40
_CONTROL = bytes(set(range(32)) - set(b"\b\t\n\f\r"))
"""Each of these takes six bytes in JSON."""
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Arrival:
    """One call's message and its room in the budget, which it keeps inside `with`.

    gRPC shows nothing of a message until it is whole. So one that does not come at once counts as the largest
    that is allowed, and after a second as stalled.
    """

    def __init__(self, budget: BodyBudget, least_bytes: int = CALL_BYTES) -> None:
        self._budget = budget
        self._least_bytes = min(least_bytes, budget.max_body_bytes)
        self._allotment: Allotment = budget.admit(self._refuse)
        self._wait = asyncio.timeout(ARRIVAL_SECONDS)
        self._refusal: str | None = None
        self._next_look: asyncio.TimerHandle

    def __enter__(self) -> "Arrival":
        return self

    def __exit__(self, *_: object) -> None:
        self._allotment.release()

    async def read(self, context: Any) -> bytes:
        """Raises OverloadedError, TooSlowError, TooLargeError, or QueryError if there is no message."""
        self._allotment.resize(self._least_bytes)
        self._next_look = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, 1)
        try:
            async with self._wait:
                data = await context.read()
        except TimeoutError:
            if self._refusal is None:
                raise TooSlowError(f"the message did not arrive in {ARRIVAL_SECONDS} s") from None
        finally:
            self._next_look.cancel()
            self._allotment.end_arrival()
        if self._refusal:
            raise OverloadedError(self._refusal)
        if not isinstance(data, bytes):
            raise QueryError("body: the call has no message")
        if len(data) > self._budget.max_body_bytes:
            raise TooLargeError(f"body: more than {self._budget.max_body_bytes} bytes (--max-body-bytes)")
        self.resize(len(data))
        return data

    def resize(self, num_bytes: int) -> None:
        """Count the message as this large, as it may be in another form. Raises OverloadedError."""
        self._allotment.resize(min(max(num_bytes, self._least_bytes), self._budget.max_body_bytes))

    def _look(self, count: int) -> None:
        self._allotment.is_stalled = count >= _STALLED_LOOKS
        if self._refusal is None and not self._allotment.is_stalled:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, count + 1)
            if count == _PROMPT_LOOKS:
                try:
                    self.resize(self._budget.max_body_bytes)
                except OverloadedError as error:
                    self._refuse(error)

    def _refuse(self, error: OverloadedError) -> None:
        self._refusal = str(error)
        if not self._wait.expired():
            self._wait.reschedule(0)


def parse_message(kind: Any, data: bytes, max_fields: int) -> Any:
    """Decode a message of at most this many fields, counting nested ones. Raises QueryError or TooLargeError.

    A field of two bytes becomes an object of fifty or more, so a long message is counted first.
    """
    try:
        if len(data) > 2 * max_fields and _count(kind.DESCRIPTOR, memoryview(data), max_fields) > max_fields:
            raise TooLargeError(f"body: more than {max_fields} fields")
        message = kind.FromString(data)
    except (DecodeError, IndexError, RecursionError):
        raise QueryError(f"body: it is not a {kind.DESCRIPTOR.name} in protobuf") from None
    _check_texts(message)
    return message


def check_escapes(data: bytes, max_body_bytes: int) -> None:
    """Refuse a message whose control characters would make its JSON, which tokenizers read, too large."""
    if (
        6 * len(data) > max_body_bytes
        and 6 * (len(data) - len(data.translate(None, _CONTROL))) > max_body_bytes
    ):
        raise TooLargeError(f"body: more than {max_body_bytes} bytes as JSON (--max-body-bytes)")


def _count(descriptor: Descriptor, data: memoryview, most: int) -> int:
    """Count a message's fields, and stop soon after `most`."""
    count = place = 0
    nested = {field.number: field.message_type for field in descriptor.fields if field.message_type}
    while place < len(data) and count <= most:
        tag, place = _varint(data, place)
        count, form = count + 1, tag & 7
        if form == _VARINT:
            place = _varint(data, place)[1]
        elif form == _LENGTH_FIRST:
            length, place = _varint(data, place)
            if length and (inner := nested.get(tag >> 3)):
                count += _count(inner, data[place : place + length], most - count)
            place += length
        else:
            place += _FIXED_BYTES.get(form, 0)
    return count


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return the number that starts here, and its end."""
    if (value := data[start]) < 128:
        return value, start + 1
    value = 0
    for index in range(10):
        value |= (data[start + index] & 127) << 7 * index
        if data[start + index] < 128:
            return value, start + index + 1
    raise DecodeError


def _check_texts(message: Any) -> None:
    """Refuse a string that is not UTF-8. Of proto2, the library gives it as bytes."""
    for field, value in message.ListFields():
        for each in value if isinstance(value, MutableSequence) else (value,):
            if field.type == FieldDescriptor.TYPE_STRING and isinstance(each, bytes):
                raise QueryError(f"{field.name}: it is not UTF-8")
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                _check_texts(each)
