"""Rounds in which both servers take the same events and then the same prompts, in turn."""

import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from app.http.exchange import PACKED
from bench.race.contenders import Contender, Dynamo, Kvindex, running
from bench.workloads import MODEL, Probe, Workload

INGEST, MEMORY = "ingest, µs a block", "resident bytes an entry"
SETTLE_SECONDS = 2.0
"""Both get this long to give back what their sockets' queues took. Its CPU time counts as ingest."""

Figures: TypeAlias = defaultdict[str, defaultdict[str, list[float]]]
"""Figure → contender → each round's value."""


def no_figures() -> Figures:
    return defaultdict(lambda: defaultdict(list))


def packed_body(prompt: Sequence[int]) -> bytes:
    return b'{"model":"%b"}\n%b' % (MODEL.encode(), array("I", prompt).tobytes())


def race(load: Workload, rounds: int) -> Figures:
    figures, marker = no_figures(), load.mark()
    for number in range(rounds):
        with both(load, number) as contenders:
            for contender in contenders:
                seconds, growth = fill(contender, load, marker)
                figures[INGEST][contender.name].append(1e6 * seconds / load.blocks)
                figures[MEMORY][contender.name].append(growth / load.entries)
            for name, probe in load.probes.items():
                for contender in contenders:
                    _score(contender, name, probe, figures)
    return figures


@contextmanager
def both(load: Workload, number: int) -> Iterator[list[Contender]]:
    """New processes. Who goes first alternates with the round's number."""
    with ExitStack() as exits:
        yield [
            exits.enter_context(running(kind, load)) for kind in (Kvindex, Dynamo)[:: -1 if number % 2 else 1]
        ]


def fill(contender: Contender, load: Workload, marker: Sequence[int]) -> tuple[float, int]:
    """Send all events as fast as it takes them. Returns its CPU seconds, and the growth of its memory."""
    meter = contender.meter
    contender.holders(marker)
    memory, seconds = meter.resident_bytes(), meter.cpu_seconds()
    for message in load.messages:
        contender.send(message)
    contender.wait_for_all(marker)
    time.sleep(SETTLE_SECONDS)
    return meter.cpu_seconds() - seconds, meter.resident_bytes() - memory


def _score(contender: Contender, name: str, probe: Probe, figures: Figures) -> None:
    for prompt in probe.prompts:
        # Dynamo counts the last block of a cached prompt, which the engine computes again.
        expected = (
            dict.fromkeys(probe.expected, len(prompt)) if isinstance(contender, Dynamo) else probe.expected
        )
        if contender.holders(prompt) != expected:
            sys.exit(f"{contender.name} answered the {name} prompt wrongly")
    seconds = contender.meter.seconds_per_request(contender.url, [contender.body(p) for p in probe.prompts])
    figures[f"score {name}, µs"][contender.name].append(1e6 * seconds)
    if name == "128k":
        if isinstance(contender, Kvindex):  # Dynamo has only JSON.
            bodies = [packed_body(prompt) for prompt in probe.prompts]
            if contender.holders_of_packed(bodies[0]) != probe.expected:
                sys.exit("kvindex answered the packed prompt wrongly")
            seconds = contender.meter.seconds_per_request(contender.url, bodies, PACKED.decode())
        figures["score 128k, our ids packed, µs"][contender.name].append(1e6 * seconds)
