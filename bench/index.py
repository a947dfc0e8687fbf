"""Measures ingest, memory and scoring through real sockets, on the compiled core and its plain twin.

Exits with status 1 if an answer is wrong or a floor is missed.
"""

import argparse
import operator
import sys
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import msgspec

from bench import workloads
from bench.meter import Meter, spread
from bench.workloads import MODEL, Workload
from tests.support.service import RunningService, wait_for

CORES = ("compiled", "python")
INGEST, MEMORY = "ingest, µs a block", "bytes an entry"
MAIN = "8 pods, blocks of 16"

WORKLOADS: dict[str, Callable[[], Workload]] = {
    MAIN: lambda: workloads.shared_prompts(16, system_prompts=32, long_prompt=True),
    "8 pods, nothing shared": workloads.nothing_shared,
    "8 pods, one block a message": workloads.decoding,
    "8 pods, SGLang's one-token pages": lambda: workloads.shared_prompts(
        1, system_prompts=4, long_prompt=False
    ),
    "1,000 pods, one prefix at many depths": workloads.ragged_prefix,
}

Figures = dict[str, dict[str, list[float]]]
"""Figure → core → each round's value."""


def measure(load: Workload, core: str) -> dict[str, float]:
    """One round, on a new process."""
    with RunningService(core=core) as service:
        meter = Meter(service.process.pid)
        socket = service.publisher("").socket
        service.score(token_ids=[1])
        service.pods()

        memory, cpu = meter.resident_bytes(), meter.cpu_seconds()
        for message in load.messages:
            socket.send_multipart(message.frames)
        wait_for(
            lambda: {p["pod"]: p["last_seq"] for p in service.pods()} == load.last_seq, "ingest", 600, 0.25
        )
        figures = {INGEST: 1e6 * (meter.cpu_seconds() - cpu) / load.blocks}
        if load.entries >= workloads.ENTRIES:
            figures[MEMORY] = (meter.resident_bytes() - memory) / load.entries
        if sum(pod["blocks"]["gpu"] for pod in service.pods()) != load.entries:
            sys.exit(f"the {core} core holds the wrong number of blocks")

        for name, (prompts, expected) in load.probes.items():
            for prompt in prompts:
                rows = service.score(model=MODEL, token_ids=prompt)["pods"]
                if {row["pod"]: row["cached_tokens"] for row in rows} != expected:
                    sys.exit(f"the {core} core answered the {name} prompt wrongly")
            bodies = [msgspec.json.encode({"model": MODEL, "token_ids": prompt}) for prompt in prompts]
            figures[f"score {name}, µs"] = 1e6 * meter.seconds_per_request(f"{service.url}/v1/score", bodies)
    return figures


def _gain(by_core: dict[str, list[float]]) -> float:
    return median(by_core["python"]) / median(by_core["compiled"])


def floors_hold(figures: Figures) -> bool:
    floors = [
        ("ingest, plain / compiled", _gain(figures[INGEST]), operator.ge, 3),
        ("score 8k, plain / compiled", _gain(figures["score 8k, µs"]), operator.ge, 2),
        ("bytes an entry, compiled", median(figures[MEMORY]["compiled"]), operator.le, 70),
    ]
    for name, value, compare, bound in floors:
        print(f"{name}: {value:.1f}, against {bound}: {'holds' if compare(value, bound) else 'MISSED'}")
    return all(compare(value, bound) for _, value, compare, bound in floors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results: dict[str, Figures] = {}
    print("| workload | figure | compiled | plain | plain / compiled |\n|---|---|---|---|---|")
    for name, build in WORKLOADS.items():
        load = build()
        figures = results[name] = defaultdict(lambda: defaultdict(list))
        for core in CORES * rounds:
            for figure, value in measure(load, core).items():
                figures[figure][core].append(value)
        for figure, by_core in figures.items():
            cells = (name, figure, *(spread(by_core[core]) for core in CORES), f"{_gain(by_core):.1f}")
            print(f"| {' | '.join(cells)} |", flush=True)
    print()
    return 0 if floors_hold(results[MAIN]) else 1


if __name__ == "__main__":
    sys.exit(main())
