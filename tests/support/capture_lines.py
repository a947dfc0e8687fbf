"""Writing captures by hand."""

import base64
import json

import msgspec

from tests.support.wire import PROMPT


def message(t, seq, *events, rank=0, **fields):
    payload = base64.b64encode(msgspec.msgpack.encode([t, events, rank])).decode()
    return {"type": "message", "t": t, "topic": "kv@a@m", "seq": seq, "payload": payload, **fields}


def query(t, cached_tokens, **fields):
    return {
        "type": "query",
        "t": t,
        "pod": "a",
        "request": {},
        "token_ids": PROMPT,
        "cached_tokens": cached_tokens,
    } | fields


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


META = {"type": "meta", "model": "m"}
