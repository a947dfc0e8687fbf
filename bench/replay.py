"""Replay against live ingest of the same messages, and its time and memory as a capture grows. Linux only."""

import argparse
import os
import subprocess
import sys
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
from tests.support import incidents
from tests.support.incidents import Scene
from tests.support.service import RunningService, wait_for

LEAST_SPEED = 0.5
MOST_GROWTH = 1.05
MOST_TIMES = 12
_SHORT_SECONDS = 3600
"""Long enough to fill the detector's tree, whose size is fixed."""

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


def replay_cost(path: Path, entries: int | None) -> Cost:
    before = os.times()
    output = subprocess.run([sys.executable, "-c", _REPLAY, path], check=True, capture_output=True).stdout
    after = os.times()
    report, peak_kib = output.splitlines()
    if (
        entries is not None
        and sum(pod["blocks"]["gpu"] for pod in msgspec.json.decode(report)["pods"]) != entries
    ):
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


def compare_sizes(folder: Path) -> tuple[bool, bool]:
    """Replay a fleet with an incident for some time, and for ten times as long. Returns which bounds hold."""
    start = replay_cost(write_capture(Workload(16), folder / "empty"), 0).cpu_seconds
    print("\n| hours | file, MB | live blocks | CPU seconds | peak memory, MB |\n|---|---|---|---|---|")
    costs = []
    for seconds in (_SHORT_SECONDS, 10 * _SHORT_SECONDS):
        scene = Scene(seconds=seconds, rate=2, stamp=seconds / 2, restart=seconds / 3, chunk_blocks=128)
        path = incidents.write_capture(folder / "fleet", scene)
        cost = replay_cost(path, None)
        costs.append(cost._replace(cpu_seconds=cost.cpu_seconds - start))
        sizes = f"{seconds / 3600:g} | {path.stat().st_size / 1e6:.0f} | {scene.pods * scene.blocks:,}"
        print(f"| {sizes} | {costs[-1].cpu_seconds:.2f} | {cost.peak_bytes / 1e6:.1f} |", flush=True)
    short, long = costs
    return (
        long.cpu_seconds <= MOST_TIMES * short.cpu_seconds,
        long.peak_bytes <= MOST_GROWTH * short.peak_bytes,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with TemporaryDirectory(prefix="kvindex-") as folder:
        is_fast = compare_speed(Path(folder), rounds)
        is_linear, is_flat = compare_sizes(Path(folder))
    print(f"\nat least {LEAST_SPEED} of live speed: {'holds' if is_fast else 'MISSED'}")
    print(f"at most {MOST_TIMES} times the time: {'holds' if is_linear else 'MISSED'}")
    print(f"at most {MOST_GROWTH} times the memory: {'holds' if is_flat else 'MISSED'}")
    return 0 if is_fast and is_linear and is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
