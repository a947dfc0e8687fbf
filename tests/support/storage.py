"""The messages of llm-d's shared storage."""

import time

import msgspec

TOPIC = "kv@SHARED_STORAGE@m"
NAME = "SHARED_STORAGE@m"


def kept(*hashes, medium="SHARED_STORAGE"):
    return ["BlockStored", list(hashes), 0, [], 0, None, medium]


def deleted(*hashes, medium="SHARED_STORAGE"):
    return ["BlockRemoved", list(hashes), medium]


def storage_payload(*events):
    """Each event is packed again, and the batch has no rank."""
    return msgspec.msgpack.encode([time.time(), [msgspec.msgpack.encode(event) for event in events]])
