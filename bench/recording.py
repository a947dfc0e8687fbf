"""How fast captures are anonymized and written, in how much memory, and what `--record` costs. Linux only."""

import re
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.meter import Meter, spread
from bench.workloads import Message, WarmFleet
from kvindex.app.captures.anonymizer import Anonymizer
from kvindex.app.captures.capture import MessageLine, Meta
from kvindex.app.captures.folder import FolderWriter
from tests.support.service import RunningService, wait_for

LEAST_STEPS_A_SECOND = 1000
MOST_GROWTH = 1.1
_ROUND_STEPS = 8000
_ROUNDS = 4
_PART_STEPS = 25
"""For each pod. Steps are made a few at a time, so that they do not count as the anonymizer's memory."""


def _line(message: Message) -> MessageLine:
    return MessageLine(message.seq, message.payload, message.frames[0].decode())


def anonymize(folder: Path) -> tuple[float, float]:
    """Return the steps a CPU-second of anonymizing and writing, and the growth of peak memory."""
    fleet, anonymizer = WarmFleet(), Anonymizer()
    writer = FolderWriter(
        folder, 2**26, Meta(started=time.time(), anonymized=True, recording="0" * 8), sys.exit
    )
    for message in fleet.load.messages:
        anonymizer.rewrite(_line(message))
    print("| steps | anonymized, a second | with writing | peak memory, MB |\n|---|---|---|---|")
    speeds, peaks = [], []
    for number in range(1, _ROUNDS + 1):
        rewriting = whole = 0.0
        for _ in range(_ROUND_STEPS // (_PART_STEPS * len(fleet.pods))):
            lines = list(map(_line, fleet.prefill_steps(_PART_STEPS)))
            started = time.process_time()
            rewritten = list(map(anonymizer.rewrite, lines))
            rewriting += time.process_time() - started
            for line in rewritten:
                writer.write(line)
            writer.flush()
            whole += time.process_time() - started
        speeds.append(_ROUND_STEPS / whole)
        peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024)
        cells = number * _ROUND_STEPS, _ROUND_STEPS / rewriting, speeds[-1], peaks[-1] / 1e6
        print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|", flush=True)
    writer.finish()
    return median(speeds), peaks[-1] / peaks[0]


def service_microseconds(*flags: str) -> float:
    """Return the service's own CPU time for a prefill step, without its writing process's."""
    fleet = WarmFleet()
    with RunningService(*flags) as service:
        meter, socket = Meter(service.process.pid), service.publisher("").socket

        def ingest(messages: list[Message]) -> float:
            before, last = meter.cpu_seconds(), {each.pod: each.seq for each in messages}
            for message in messages:
                socket.send_multipart(message.frames)
            wait_for(lambda: {p["pod"]: p["last_seq"] for p in service.pods()} == last, "ingest", 600, 0.25)
            return 1e6 * (meter.cpu_seconds() - before) / len(messages)

        ingest(fleet.load.messages)
        return ingest(fleet.prefill_steps(250))


def main() -> int:
    with TemporaryDirectory(prefix="kvindex-") as folder:
        speed, growth = anonymize(Path(folder))
        print("\n| service | its CPU for a step, µs |\n|---|---|")
        for name, flags in (("as it is", []), ("with `--record`", [f"--record={folder}"])):
            print(f"| {name} | {spread([service_microseconds(*flags) for _ in range(3)])} |", flush=True)
    is_fast, is_flat = speed >= LEAST_STEPS_A_SECOND, growth <= MOST_GROWTH
    print(f"\nat least {LEAST_STEPS_A_SECOND} steps a second: {'holds' if is_fast else 'MISSED'}")
    print(f"at most {MOST_GROWTH} times the memory: {'holds' if is_flat else 'MISSED'}")
    return 0 if is_fast and is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
