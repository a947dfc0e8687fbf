"""The header that carries warnings, for which the other indexers' replies have no room."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvindex.app.api.replies import Reply
from kvindex.indexer.scoring.types import Caveat

WARNING_HEADER = "kvindex-warning"
WARNED: dict[int | str, dict[str, Any]] = {
    200: {
        "headers": {
            WARNING_HEADER: {"description": "The codes of any warnings", "schema": {"type": "string"}}
        }
    }
}
"""The header's OpenAPI description."""

_ENCODER = msgspec.json.Encoder()


def warned_reply(answer: object, warnings: Sequence[Caveat]) -> Reply:
    if not warnings:
        return Reply(200, _ENCODER.encode(answer))
    codes = ", ".join(dict.fromkeys(warning.code for warning in warnings))
    return Reply(200, _ENCODER.encode(answer), headers=((WARNING_HEADER, codes),))
