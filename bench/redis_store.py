"""Measures the shared store beside a key-per-block layout, on one standalone server.

Exits with status 1 if an answer is wrong or a target is missed.
"""

import argparse
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import msgspec

from bench import workloads
from bench.key_per_block import KeyPerBlock
from bench.meter import Meter, spread
from bench.workloads import MODEL, Workload
from tests.support.redis_servers import Server
from tests.support.service import RunningService, wait_for

INGEST, MEMORY, SCORE = "ingest, µs a block", "server bytes an entry", "score 8k, µs"
TARGETS = {INGEST: 3, MEMORY: 2, SCORE: 5}
"""The least that the yardstick's cost may be, in multiples of ours."""

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "shared prompts": lambda: workloads.shared_prompts(16, system_prompts=32, long_prompt=False),
    "nothing shared": workloads.nothing_shared,
}


def used_memory(server: Server) -> int:
    return int(server.ask("INFO", "memory")["used_memory"])


def measure_ours(load: Workload, server: Server) -> dict[str, float]:
    """Whole processes: ZMQ into a writer, and HTTP into a scorer."""
    store, pid = f"--store={server.url}", server.process.pid
    with RunningService(store, "--role=ingest") as writer, RunningService(store, "--role=score") as scorer:
        socket = writer.publisher("").socket
        both, alone, of_server = Meter(writer.process.pid, pid), Meter(writer.process.pid), Meter(pid)
        memory, resident = used_memory(server), alone.resident_bytes()
        cpu, server_cpu = both.cpu_seconds(), of_server.cpu_seconds()
        for message in load.messages:
            socket.send_multipart(message.frames)
        wait_for(
            lambda: {p["pod"]: p["last_seq"] for p in scorer.pods()} == load.last_seq, "ingest", 300, 0.25
        )
        figures = {
            INGEST: 1e6 * (both.cpu_seconds() - cpu) / load.blocks,
            "ingest, the server's part": 1e6 * (of_server.cpu_seconds() - server_cpu) / load.blocks,
            MEMORY: (used_memory(server) - memory) / load.entries,
            "writer bytes an entry": (alone.resident_bytes() - resident) / load.entries,
        }
        if sum(pod["blocks"]["gpu"] for pod in scorer.pods()) != load.entries:
            sys.exit("the store holds the wrong number of blocks")
        if probe := load.probes.get("8k"):
            for prompt in probe.prompts:
                rows = scorer.score(model=MODEL, token_ids=prompt)["pods"]
                if {row["pod"]: row["cached_tokens"] for row in rows} != probe.expected:
                    sys.exit("the store answered a prompt wrongly")
            bodies = [msgspec.json.encode({"model": MODEL, "token_ids": prompt}) for prompt in probe.prompts]
            for name, meter in (
                (SCORE, Meter(scorer.process.pid, pid)),
                ("score, the server's part", of_server),
            ):
                figures[name] = 1e6 * meter.seconds_per_request(f"{scorer.url}/v1/score", bodies)
    return figures


def measure_yardstick(load: Workload, server: Server) -> dict[str, float]:
    """In this process, so that it pays for no ZMQ, HTTP or JSON."""
    index, memory = KeyPerBlock(server.client), used_memory(server)
    both, of_server = Meter(os.getpid(), server.process.pid), Meter(server.process.pid)
    cpu, server_cpu = both.cpu_seconds(), of_server.cpu_seconds()
    for message in load.messages:
        index.apply(message)
    figures = {
        INGEST: 1e6 * (both.cpu_seconds() - cpu) / load.blocks,
        "ingest, the server's part": 1e6 * (of_server.cpu_seconds() - server_cpu) / load.blocks,
        MEMORY: (used_memory(server) - memory) / load.entries,
    }
    if probe := load.probes.get("8k"):
        prompts = [array("I", prompt) for prompt in probe.prompts] * 16
        cpu, server_cpu = both.cpu_seconds(), of_server.cpu_seconds()
        if any(index.cached_tokens(prompt) != probe.expected for prompt in prompts):
            sys.exit("the yardstick answered a prompt wrongly")
        figures[SCORE] = 1e6 * (both.cpu_seconds() - cpu) / len(prompts)
        figures["score, the server's part"] = 1e6 * (of_server.cpu_seconds() - server_cpu) / len(prompts)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--server", choices=("valkey-server", "redis-server"), default="valkey-server")
    flags, missed = parser.parse_args(), False
    print("| workload | figure | kvindex | key per block | ratio | target |\n|---|---|---|---|---|---|")
    with Server(name=flags.server) as server:
        for name, build in WORKLOADS.items():
            load = build()
            ours: dict[str, list[float]] = defaultdict(list)
            theirs: dict[str, list[float]] = defaultdict(list)
            for measure, figures in [(measure_ours, ours), (measure_yardstick, theirs)] * flags.rounds:
                server.kill()
                server.start()
                for figure, value in measure(load, server).items():
                    figures[figure].append(value)
            for figure, values in ours.items():
                ratio, target = median(theirs[figure] or [0]) / median(values), TARGETS.get(figure, 0)
                missed |= ratio < target
                other = (spread(theirs[figure]), f"{ratio:.1f}") if ratio else ("", "")
                verdict = f"{target}{' MISSED' * (ratio < target)}" if target else ""
                print(f"| {' | '.join((name, figure, spread(values), *other, verdict))} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
