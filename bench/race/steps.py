"""What a warm fleet's prefill and decode steps cost, when each arrives alone."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from statistics import mean
from typing import NamedTuple

from bench.meter import Meter
from bench.race.floor import receiver
from bench.race.rounds import FLOOR, Figures, both, no_figures, send_paced
from bench.workloads import STEP_SECONDS, Message, WarmFleet
from kvindex.app.tools.publisher import Publisher

PREFILL, DECODE = "a prefill step, µs", "a decode step, µs"

_TURNS, _STEPS_A_TURN = 2, 325
_LEAD_IN_MESSAGES = 600
"""Of a turn. They are not counted, so that chores which a server does on a timer have reached their pace."""
_MOST_LATENESS = 1.25
_REST_SECONDS = 0.05
"""After a turn, so that its last messages' work counts."""


class _Runner(NamedTuple):
    name: str
    meter: Meter
    send: Callable[[Message], object]


def race_steps(rounds: int) -> Figures:
    figures, fleet = no_figures(), WarmFleet()
    pause = STEP_SECONDS / len(fleet.pods)
    kinds = [
        (figure, [make(_STEPS_A_TURN) for _ in range(_TURNS)], fleet.probes())
        for figure, make in ((PREFILL, fleet.prefill_steps), (DECODE, fleet.decode_steps))
    ]
    for number in range(rounds):
        with both(fleet.load, number) as contenders, _floor(fleet.pods) as floor:
            runners = [*(_Runner(each.name, each.meter, each.send) for each in contenders), floor]
            for runner in runners:
                send_paced(runner.send, fleet.load.messages, pause)
            for figure, turns, probes in kinds:
                seconds = [[_turn(runner, messages, pause) for runner in runners] for messages in turns]
                for runner, own in zip(runners, zip(*seconds, strict=True), strict=True):
                    figures[figure][runner.name].append(1e6 * mean(own))
                for contender in contenders:
                    if any(contender.holders(probe.prompts[0]) != probe.expected for probe in probes):
                        sys.exit(f"{contender.name} answered wrongly after the turns of {figure}")
    return figures


def _turn(runner: _Runner, messages: Sequence[Message], pause: float) -> float:
    """Returns the CPU seconds that a message took."""
    send_paced(runner.send, messages[:_LEAD_IN_MESSAGES], pause)
    before, counted = runner.meter.cpu_seconds(), messages[_LEAD_IN_MESSAGES:]
    started = time.perf_counter()
    send_paced(runner.send, counted, pause)
    if (lateness := (time.perf_counter() - started) / (pause * len(counted))) > _MOST_LATENESS:
        print(
            f"the machine is busy: a turn of {runner.name} took {lateness:.1f} times too long",
            file=sys.stderr,
        )
    time.sleep(_REST_SECONDS)
    return (runner.meter.cpu_seconds() - before) / len(counted)


@contextmanager
def _floor(pods: Sequence[str]) -> Iterator[_Runner]:
    with ExitStack() as exits:
        engines = {pod: exits.enter_context(closing(Publisher(""))) for pod in pods}
        meter = exits.enter_context(receiver([engine.endpoint for engine in engines.values()]))
        for engine in engines.values():
            engine.wait_for_subscriber()
        yield _Runner(
            FLOOR, meter, lambda message: engines[message.pod].socket.send_multipart(message.frames)
        )
