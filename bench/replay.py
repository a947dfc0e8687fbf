"""Replay against live ingest of the same messages, and replay's memory as a capture grows. Linux only."""

import argparse
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from bench import workloads
from bench.meter import Meter, spread
from bench.workloads import Workload
from kvindex.app.captures.capture import MessageLine, Meta
from kvindex.app.captures.writer import CaptureWriter
from tests.support.service import RunningService, wait_for

LEAST_SPEED = 0.5
MOST_GROWTH = 1.05
_LIVE_PROMPTS = 400

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "prefill, 128 blocks a message": workloads.nothing_shared,
    "decoding, 1 block a message": workloads.decoding,
}

# A child's `ru_maxrss` starts from its parent's, so the child reads its own peak.
_REPLAY = """
import sys
from kvindex.app.cli.main import run
status = run(["replay", "--json", sys.argv[1]])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


def write_capture(load: Workload, path: Path) -> Path:
    writer = CaptureWriter(path, force=True)
    writer.start(Meta())
    for number, message in enumerate(load.messages):
        writer.write(MessageLine(message.seq, message.payload, message.frames[0].decode(), t=number / 1000))
    writer.finish()
    return path


def replay_cost(path: Path, entries: int) -> Cost:
    before = os.times()
    output = subprocess.run([sys.executable, "-c", _REPLAY, path], check=True, capture_output=True).stdout
    after = os.times()
    report, peak_kib = output.splitlines()
    if sum(pod["blocks"]["gpu"] for pod in msgspec.json.decode(report)["pods"]) != entries:
        sys.exit(f"{path.name} replays to the wrong number of blocks")
    return Cost(sum(after[2:4]) - sum(before[2:4]), 1024 * int(peak_kib))


def live_seconds(load: Workload) -> float:
    with RunningService() as service:
        meter, socket = Meter(service.process.pid), service.publisher("").socket
        service.pods()
        before = meter.cpu_seconds()
        for message in load.messages:
            socket.send_multipart(message.frames)
        wait_for(
            lambda: {p["pod"]: p["last_seq"] for p in service.pods()} == load.last_seq, "ingest", 600, 0.25
        )
        return meter.cpu_seconds() - before


def churning(num_prompts: int) -> Workload:
    """8 pods store prompts of 2,048 tokens, and evict the oldest, so that the live blocks stay the same."""
    load = Workload(16)
    held: deque[tuple[str, list[int]]] = deque()
    for number in range(num_prompts):
        pod = f"pod-{number % 8}"
        held.append((pod, load.store(pod, load.tokens(workloads.PREFILL_TOKENS))))
        if len(held) > _LIVE_PROMPTS:
            load.remove(*held.popleft())
    return load


def compare_speed(folder: Path, rounds: int) -> bool:
    empty = partial(replay_cost, write_capture(Workload(16), folder / "empty"), 0)
    start = median(empty().cpu_seconds for _ in range(rounds))
    print(f"CPU seconds. Replay's start, {start:.2f} s, is left out, as the service's is.\n")
    print("| workload | file | live | replay | speed against live |\n|---|---|---|---|---|")
    speeds = []
    for name, build in WORKLOADS.items():
        load = build()
        live = [live_seconds(load) for _ in range(rounds)]
        for file in ("plain", "gzip"):
            path = write_capture(load, folder / ("load.gz" if file == "gzip" else "load"))
            replay = [replay_cost(path, load.entries).cpu_seconds - start for _ in range(rounds)]
            speeds.append(median(live) / median(replay))
            print(f"| {name} | {file} | {spread(live)} | {spread(replay)} | {speeds[-1]:.2f} |", flush=True)
    return min(speeds) >= LEAST_SPEED


def compare_memory(folder: Path) -> bool:
    print("\n| messages | file, MB | live blocks | peak memory, MB |\n|---|---|---|---|")
    peaks = []
    for num_prompts in (1200, 10_200):
        load = churning(num_prompts)
        path = write_capture(load, folder / "load")
        peaks.append(replay_cost(path, load.entries).peak_bytes)
        sizes = f"{path.stat().st_size / 1e6:.0f} | {load.entries:,} | {peaks[-1] / 1e6:.1f}"
        print(f"| {len(load.messages):,} | {sizes} |", flush=True)
    return peaks[1] <= MOST_GROWTH * peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with TemporaryDirectory(prefix="kvindex-") as folder:
        is_fast, is_flat = compare_speed(Path(folder), rounds), compare_memory(Path(folder))
    print(f"\nat least {LEAST_SPEED} of live speed: {'holds' if is_fast else 'MISSED'}")
    print(f"at most {MOST_GROWTH} times the memory: {'holds' if is_flat else 'MISSED'}")
    return 0 if is_fast and is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
