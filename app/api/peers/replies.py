"""What a peer's reply says where its own form has no room for it."""

from collections.abc import Iterable

import msgspec

from kvindex.app.api.errors import ErrorReply, reply_for
from kvindex.app.api.exchange import Reply
from kvindex.indexer.scoring.types import Caveat

WARNING_HEADER = "kvindex-warning"

_ENCODER = msgspec.json.Encoder()


def warned_reply(answer: object, warnings: Iterable[Caveat]) -> Reply:
    codes = ", ".join(dict.fromkeys(warning.code for warning in warnings))
    headers = ((WARNING_HEADER.encode(), codes.encode()),) if codes else ()
    return Reply(200, _ENCODER.encode(answer), headers=headers)


def status_and_cause(error: Exception) -> tuple[int, str]:
    """As kvindex's own routes give them."""
    status, body = reply_for(error)
    return status, msgspec.json.decode(body, type=ErrorReply).error.message
