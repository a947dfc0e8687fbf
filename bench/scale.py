"""Measures 10,000,000 entries beside 1,000,000, and what large chores do to the latency of scores.

Exits with status 1 if an answer is wrong or a target is missed.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import msgspec

from bench import workloads
from bench.index import MEMORY, measure
from bench.meter import Connection, spread
from bench.workloads import ENTRIES, MODEL, PREFILL_TOKENS, Workload
from tests.support.redis_servers import Server
from tests.support.service import RunningService, wait_for

ROUNDS = 3
MOST_GROWTH = 1.5
MOST_DELAY_MS = 20


def growth_holds() -> bool:
    loads = [workloads.shared_prompts(16, 32, long_prompt=False, entries=n) for n in (ENTRIES, 10 * ENTRIES)]
    rounds = [[measure(load, "compiled") for load in loads] for _ in range(ROUNDS)]
    print("| figure | 1 M entries | 10 M entries | ratio |\n|---|---|---|---|")
    holds = True
    for figure in (MEMORY, "score 1k, µs", "score 8k, µs"):
        small, large = ([each[i][figure] for each in rounds] for i in (0, 1))
        ratio = median(large) / median(small)
        holds &= ratio <= MOST_GROWTH
        verdict = f"{ratio:.2f}{' MISSED' * (ratio > MOST_GROWTH)}"
        print(f"| {figure} | {spread(small)} | {spread(large)} | {verdict} |")
    return holds


def slowest_score_ms(service: RunningService, body: bytes, chore: Callable[[], object]) -> float:
    """During the chore and the two seconds after it, which cover its sweep in the process."""
    with ThreadPoolExecutor(1) as beside, Connection(f"{service.url}/v1/score") as connection:
        times = [connection.time_request(body)]
        doing, resting = beside.submit(chore), beside.submit(time.sleep, 2)
        while not resting.done():
            times.append(connection.time_request(body))
        doing.result()
    return 1000 * max(times[1:])


def delays(load: Workload, body: bytes, flags: list[str]) -> dict[str, float]:
    with RunningService(*flags) as service:
        engine = service.publisher(f"kv@large@{MODEL}")

        def fill() -> None:
            for message in load.messages:
                seq = engine.publish_payload(message.payload)
            wait_for(lambda: any(p["last_seq"] == seq for p in service.pods()), "ingest", 300, 0.1)

        def save() -> None:
            with service.http.stream("GET", "/v1/snapshot") as reply:
                for _ in reply.raise_for_status().iter_raw():
                    pass

        chores: dict[str, Callable[[], object]] = {
            "nothing": lambda: None,
            "a snapshot": save,
            "a clear": lambda: engine.publish([{"type": "AllBlocksCleared"}]),
            "a DELETE": lambda: service.http.delete("/v1/pods/large").raise_for_status(),
        }
        if any("--store" in flag for flag in flags):
            del chores["a snapshot"]
        small = service.publisher(f"kv@small@{MODEL}")
        service.wait_for_pod("small", last_seq=small.publish_payload(load.messages[0].payload))
        figures = {}
        for name, chore in chores.items():
            if service.metric("kvindex_entries") < ENTRIES:
                fill()
            time.sleep(1)
            figures[name] = slowest_score_ms(service, body, chore)
        if service.metric("kvindex_entries") >= ENTRIES:
            sys.exit("the pod's entries were not reclaimed")
    return figures


def delays_hold() -> bool:
    load = Workload(16)
    prompt = load.tokens(PREFILL_TOKENS)
    load.store("large", prompt)
    while load.entries < ENTRIES:
        load.store("large", load.tokens(PREFILL_TOKENS))
    body, holds = msgspec.json.encode({"model": MODEL, "token_ids": prompt[:1024]}), True
    print("\n| store | beside | slowest score, ms |\n|---|---|---|")
    with Server() as server:
        for store in ("memory", "valkey"):
            shared = [[f"--store={server.url}", f"--store-prefix=round-{i}"] for i in range(ROUNDS)]
            rounds = [delays(load, body, flags if store == "valkey" else []) for flags in shared]
            for chore in rounds[0]:
                values = [each[chore] for each in rounds]
                missed = chore in ("a clear", "a DELETE") and max(values) > MOST_DELAY_MS
                holds &= not missed
                print(f"| {store} | {chore} | {spread(values)}{' MISSED' * missed} |", flush=True)
    return holds


if __name__ == "__main__":
    sys.exit(int(not all([growth_holds(), delays_hold()])))
