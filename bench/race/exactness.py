"""How often each system's answer is the engine's own, on the captures whose events suffice."""

import json
import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from kvindex.app.captures.capture import MessageLine, QueryLine, read_capture
from kvindex.app.captures.lines import read_lines
from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.publisher import Publisher
from tests.support.dynamo import RunningDynamo
from tests.support.service import wait_for

_MARKERS = count(2**31)


def our_exact(path: Path) -> tuple[int, int]:
    """How many of how many."""
    results = [each.predicted_tokens == each.engine_tokens for each in Replay([path]).run()]
    return sum(results), len(results)


def dynamos_exact(path: Path) -> int:
    """In its favour, its answer counts with or without the last-token rule, and no restart is shown."""
    meta = json.loads(next(read_lines(path))[1])
    records = [record for _, record in read_capture(path)]
    pods = list(dict.fromkeys(record.pod for record in records if isinstance(record, QueryLine)))
    size, exact = meta["block_size"], 0
    with ExitStack() as exits:
        engines = {pod: exits.enter_context(closing(Publisher(""))) for pod in pods}
        workers = ",".join(f"{number}={engines[pod].endpoint}" for number, pod in enumerate(pods))
        dynamo = exits.enter_context(RunningDynamo(f"--block-size={size}", f"--workers={workers}"))
        for engine in engines.values():
            engine.wait_for_subscriber()
        for record in records:
            if isinstance(record, MessageLine):
                engines[record.pod or record.topic.split("@")[1]].publish_payload(record.payload)
            elif isinstance(record, QueryLine):
                _catch_up(dynamo, engines[record.pod], size)
                request, ids = record.request, record.token_ids
                adapter = request.lora or (
                    request.model if request.model not in (None, meta["model"]) else None
                )
                found = _ask(dynamo, ids, lora_name=adapter, cache_salt=request.cache_salt)
                matched = found.get(str(pods.index(record.pod)), {}).get("longest_matched", 0)
                exact += record.cached_tokens in (matched, min(matched, (len(ids) - 1) // size * size))
    return exact


def _catch_up(dynamo: RunningDynamo, engine: Publisher, size: int) -> None:
    """Dynamo does not say how far it has read. So store a block on each tier, and await them."""
    first, second = next(_MARKERS), next(_MARKERS)
    events = [
        ["BlockStored", [first], None, [first] * size, size, None, "GPU"],
        ["BlockStored", [second], first, [second] * size, size, None, "CPU"],
    ]
    engine.publish_payload(msgspec.msgpack.encode([time.time(), events, 0]))
    ids = [first] * size + [second] * size
    wait_for(
        lambda: [each["cpu"] for each in _ask(dynamo, ids).values()] == [2 * size], "Dynamo to catch up", 10
    )


def _ask(dynamo: RunningDynamo, ids: list[int], **fields: str | None) -> dict[str, Any]:
    reply = dynamo.http.post("/query", json={"model_name": "default", "token_ids": ids, **fields})
    instances: dict[str, Any] = reply.raise_for_status().json()["instances"]
    return instances
