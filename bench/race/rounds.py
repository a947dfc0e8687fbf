"""Rounds in which both servers take the same events and then the same prompts, in turn."""

import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from statistics import mean
from typing import TypeAlias

from bench.meter import Meter
from bench.race import floor
from bench.race.contenders import Contender, Dynamo, Kvindex, running
from bench.workloads import MODEL, Message, Probe, Workload
from kvindex._bodies import PACKED
from kvindex.app.api.replies import JSON

INGEST, MEMORY = "ingest, µs a block", "resident bytes an entry"
PACKED_SCORE = "score 128k, our ids packed, µs"
SETTLE_SECONDS = 2.0
"""Both get this long to give back what their sockets' queues took. Its CPU time counts as ingest."""

FLOOR = "floor"
"""Stands beside the contenders in `Figures`."""

_TURNS, _TURN_SECONDS = 6, 0.1
_CALM_SECONDS = 0.001
"""Several times what either server takes for a message."""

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
                seconds = fill(contender, load, marker)
                figures[INGEST][contender.name].append(1e6 * seconds / load.blocks)
            with floor.sink() as sink:
                for name, probe in load.probes.items():
                    _score(contenders, sink, name, probe, figures)
    return figures


@contextmanager
def both(load: Workload, number: int) -> Iterator[list[Contender]]:
    """New processes. Who goes first alternates with the round's number."""
    with ExitStack() as exits:
        yield [
            exits.enter_context(running(kind, load)) for kind in (Kvindex, Dynamo)[:: -1 if number % 2 else 1]
        ]


def memory(load: Workload, rounds: int) -> Figures:
    """Messages are paced, so that what is measured is each server's index, and not its queues."""
    figures, marker = no_figures(), load.mark()
    for number in range(rounds):
        with both(load, number) as contenders:
            for contender in contenders:
                contender.holders(marker)
                before = contender.meter.resident_bytes()
                send_paced(contender.send, load.messages, _CALM_SECONDS)
                contender.wait_for_all(marker)
                time.sleep(SETTLE_SECONDS)
                growth = contender.meter.resident_bytes() - before
                figures[MEMORY][contender.name].append(growth / load.entries)
    return figures


def fill(contender: Contender, load: Workload, marker: Sequence[int]) -> float:
    """Send all events as fast as it takes them. Returns its CPU seconds."""
    contender.holders(marker)
    seconds = contender.meter.cpu_seconds()
    for message in load.messages:
        contender.send(message)
    contender.wait_for_all(marker)
    time.sleep(SETTLE_SECONDS)
    return contender.meter.cpu_seconds() - seconds


def send_paced(send: Callable[[Message], object], messages: Sequence[Message], seconds: float) -> None:
    """Send messages that far apart. A sender that is held up makes up for it with no burst."""
    due = time.perf_counter()
    for message in messages:
        due = max(due + seconds, now := time.perf_counter())
        time.sleep(due - now)
        send(message)


def _score(
    contenders: Sequence[Contender], sink: tuple[str, Meter], name: str, probe: Probe, figures: Figures
) -> None:
    """In short turns, since the machine's speed changes from one second to the next."""
    turns = []
    for contender in contenders:
        _check(contender, name, probe)
        is_ours = isinstance(contender, Kvindex)
        bodies = [contender.body(prompt) for prompt in probe.prompts]
        forms = {f"score {name}, µs": (bodies, JSON)}
        if name == "128k":  # Dynamo has only JSON.
            forms[PACKED_SCORE] = (
                (list(map(packed_body, probe.prompts)), PACKED) if is_ours else (bodies, JSON)
            )
        servers = {contender.name: (contender.url, contender.meter)} | ({FLOOR: sink} if is_ours else {})
        for (figure, form), (who, (url, meter)) in product(forms.items(), servers.items()):
            turns.append((figure, who, partial(meter.seconds_per_request, url, *form, _TURN_SECONDS)))
    seconds = [[take() for _, _, take in turns] for _ in range(_TURNS)]
    for (figure, who, _), own in zip(turns, zip(*seconds, strict=True), strict=True):
        figures[figure][who].append(1e6 * mean(own))


def _check(contender: Contender, name: str, probe: Probe) -> None:
    for prompt in probe.prompts:
        if isinstance(contender, Kvindex):
            is_right = (
                contender.holders(prompt)
                == contender.holders_of_packed(packed_body(prompt))
                == probe.expected
            )
        else:  # It counts the last block of a cached prompt, which the engine computes again.
            is_right = contender.holders(prompt) == dict.fromkeys(probe.expected, len(prompt))
        if not is_right:
            sys.exit(f"{contender.name} answered the {name} prompt wrongly")
