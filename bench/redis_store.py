"""Measures the shared store on standalone servers, beside the last release and a key-per-block layout.

Exits with status 1 if an answer is wrong or a target is missed.
"""

import argparse
import os
import random
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple, TypeAlias

import msgspec

from bench import workloads
from bench.key_per_block import KeyPerBlock
from bench.meter import Connection, Meter, spread
from bench.race.rounds import send_paced
from bench.release import built_release, serve
from bench.workloads import MODEL, STEP_SECONDS, Message, Probe, WarmFleet, Workload
from kvindex.app.tools.engine import stored_event
from kvindex.indexer.backends.redis.schema import KeyNames
from tests.support.redis_servers import Server
from tests.support.service import wait_for

PREFILL, DECODE = "a prefill step, µs", "a decode step, µs"
MEMORY, SCORE = "server bytes an entry", "score 8k, µs"
TARGETS = {
    ("8 pods", PREFILL): 2,
    ("8 pods", DECODE): 3,
    ("shared prompts", MEMORY): 2,
    ("shared prompts", SCORE): 5,
    ("nothing shared", MEMORY): 2,
}
"""The least that the other side's cost may be, in multiples of ours."""

_MESSAGE_SECONDS = STEP_SECONDS / 8
_TURNS, _MESSAGES_A_TURN = 3, 1920
_REST_SECONDS = 0.06
"""After a turn, so that its last flush counts."""
_SERVERS_PART = "{}: the server's part"

Figures: TypeAlias = defaultdict[str, list[float]]
"""Each round's value of each figure."""


class Run(NamedTuple):
    """What the command line has chosen."""

    release: Path
    server: str
    rounds: int
    entries: int


class Deployment:
    """A server, a writer and a scorer as whole processes, of the release in a folder or of this code."""

    def __init__(self, release: Path | None, server: str, *flags: str) -> None:
        with ExitStack() as exits:
            self.server = exits.enter_context(Server(name=server))
            store = f"--store={self.server.url}"
            self.writer = exits.enter_context(serve(release, store, "--role=ingest", *flags))
            self.scorer = exits.enter_context(serve(release, store, "--role=score"))
            self._socket = self.writer.publisher("").socket
            self.close = exits.pop_all().close
        self.of_server = Meter(self.server.process.pid)
        self.of_writing = Meter(self.server.process.pid, self.writer.process.pid)
        self.of_scoring = Meter(self.server.process.pid, self.scorer.process.pid)

    def send(self, message: Message) -> None:
        self._socket.send_multipart(message.frames)

    def fill(self, messages: Sequence[Message]) -> None:
        """Send messages as fast as they are taken, and wait until the store has them."""
        for message in messages:
            self.send(message)
        last = {message.pod: message.seq for message in messages}.items()
        wait_for(lambda: last <= {p["pod"]: p["last_seq"] for p in self.scorer.pods()}.items(), "ingest", 600)

    def has_written(self, messages: Sequence[Message]) -> bool:
        """Whether the table has come to these messages. It costs the writer and the scorer nothing."""
        last = {f"p0@{message.pod}": message.seq for message in messages}
        rows = zip(self.server.ask("HMGET", "kvindex:{table}", *last), last.values(), strict=True)
        return all(row and msgspec.msgpack.decode(row)["seq"] >= seq for row, seq in rows)

    def holders(self, prompt: Sequence[int]) -> dict[str, int]:
        rows = self.scorer.score(model=MODEL, token_ids=prompt)["pods"]
        return {row["pod"]: row["cached_tokens"] for row in rows if row["cached_tokens"]}

    def check(self, probe: Probe) -> None:
        for prompt in probe.prompts:
            if (found := self.holders(prompt)) != probe.expected:
                sys.exit(f"the store answered {found}, and {probe.expected} was right")

    def num_fields(self) -> int:
        """Count the shards' blocks and stamps."""
        return sum(self.server.ask("HLEN", shard) for shard in KeyNames("kvindex").shards)


def steps(run: Run, num_pods: int) -> tuple[Figures, Figures]:
    """A warm fleet's steps, 2,000 a second in all. Both sides run at once, and are sent them in turns."""
    fleet, sides = WarmFleet(num_pods), (Figures(list), Figures(list))
    count = _MESSAGES_A_TURN // num_pods
    kinds = [
        (figure, [make(count) for _ in range(_TURNS)], fleet.probes())
        for figure, make in ((PREFILL, fleet.prefill_steps), (DECODE, fleet.decode_steps))
    ]
    beside = fleet.decode_steps(_TURNS * count)
    for _ in range(run.rounds):
        with (
            closing(Deployment(None, run.server)) as ours,
            closing(Deployment(run.release, run.server)) as theirs,
        ):
            ours.fill(fleet.load.messages)
            theirs.fill(fleet.load.messages)
            for figure, turns, probes in kinds:
                costs = [[_turn(side, turn) for side in (ours, theirs)] for turn in turns]
                for side, figures, own in zip((ours, theirs), sides, zip(*costs, strict=True), strict=True):
                    names = figure, _SERVERS_PART.format(figure), f"{figure}: steps sent a second"
                    for name, values in zip(names, zip(*own, strict=True), strict=True):
                        figures[name].append(mean(values))
                    for probe in probes:
                        side.check(probe)
            for side, figures in zip((ours, theirs), sides, strict=True):
                for what, delays in _delays(side, beside).items():
                    figures[f"from a busy pod's {what} to its score, ms"].append(1000 * median(delays))
    return sides


def _turn(side: Deployment, messages: Sequence[Message]) -> tuple[float, float, float]:
    """Return a message's µs of CPU in the writer and the server, those in the server, and the rate.

    On a busy machine the rate falls, and fewer steps then share each flush.
    """
    meters = side.of_writing, side.of_server
    before = [meter.cpu_seconds() for meter in meters]
    started = time.perf_counter()
    send_paced(side.send, messages, _MESSAGE_SECONDS)
    rate = len(messages) / (time.perf_counter() - started)
    time.sleep(_REST_SECONDS)
    while not side.has_written(messages[-64:]):
        time.sleep(_REST_SECONDS)
    both, part = (1e6 * (m.cpu_seconds() - b) / len(messages) for m, b in zip(meters, before, strict=True))
    return both, part, rate


def _delays(side: Deployment, beside: Sequence[Message]) -> Figures:
    """Time one more pod's stores until a score shows them, while the others go on with their steps."""
    load, delays = Workload(16), Figures(list)
    kinds = cycle([("prefill", workloads.PREFILL_TOKENS), ("one block", 16)])
    with closing(side.writer.publisher("")) as engine, ThreadPoolExecutor(1) as sender:
        sending = sender.submit(send_paced, side.send, beside, _MESSAGE_SECONDS)
        while not sending.done():
            what, num_tokens = next(kinds)
            load.store("watched", (prompt := [len(load.messages)] * (num_tokens + 1))[:-1])
            started = time.perf_counter()
            engine.socket.send_multipart(load.messages[-1].frames)
            while side.holders(prompt) != {"watched": num_tokens}:
                if time.perf_counter() - started > 60:
                    sys.exit("a store has not shown in a score for a minute")
            delays[what].append(time.perf_counter() - started)
            time.sleep(load.rng.uniform(0, 0.03))
    return delays


def cleaning(run: Run) -> tuple[Figures, Figures]:
    """The server's CPU from the end of a pod's 128 blocks until they have left a large index's shards."""
    load, sides = Workload(1), (Figures(list), Figures(list))
    while load.entries < run.entries:
        load.store(f"large-{len(load.messages) % 64}", load.tokens(workloads.PREFILL_TOKENS))
    for release, figures in zip((None, run.release), sides, strict=True):
        with closing(Deployment(release, run.server, f"--max-blocks={2 * run.entries}")) as side:
            for start in range(0, len(load.messages), 256):
                side.fill(load.messages[start : start + 256])
            # The release scans alike for each, for about a minute.
            for end in ("a clear",) if release else ("a clear", "a restart", "a deletion") * run.rounds:
                figures[f"{end}, ms of the server"].append(1000 * _clean(side, end))
    return sides


def _clean(side: Deployment, end: str) -> float:
    pod = f"small-{time.monotonic_ns()}"
    small, later = Workload(1, rng=random.Random(pod)), Workload(1)
    prompt = [workloads.VOCABULARY, *small.tokens(128)]  # No large pod has its first token.
    small.store(pod, prompt[:-1])
    side.fill(small.messages)
    side.check(Probe([prompt], {pod: 128}))
    num_fields, before = side.num_fields(), side.of_server.cpu_seconds()
    if end == "a deletion":
        side.scorer.http.delete(f"/v1/pods/{pod}").raise_for_status()
    else:
        later.last_seq = small.last_seq if end == "a clear" else {}
        later.send(pod, {"type": "AllBlocksCleared"})
        side.send(later.messages[0])
    wait_for(lambda: side.num_fields() <= num_fields - 128, "the sweep", 600, 0.25)
    seconds = side.of_server.cpu_seconds() - before
    side.check(Probe([prompt], {}))
    return seconds


def new_streams(run: Run) -> tuple[Figures, Figures]:
    """Streams that all begin at once, and then new adapters among a thousand."""
    sides = Figures(list), Figures(list)
    for count in (1000, 4000, 16_000) * run.rounds:
        load = Workload(16)
        prompt = load.tokens(17)
        for number in range(count):
            load.store(f"pod-{number}", prompt[:-1])
        for release, figures in zip((None, run.release), sides, strict=True):
            with closing(Deployment(release, run.server, f"--max-streams={count}")) as side:
                figures[f"one of {count:,} new streams, µs"].append(1e6 * _begin(side, load) / count)
                if len(side.scorer.score(model=MODEL, token_ids=prompt, limit=count)["pods"]) != count:
                    sys.exit("a new stream is missing from a score")
                if count == 1000:
                    usual, after = _scores_after_adapters(side, load)
                    figures["a score among 1,000, ms"].append(1000 * usual)
                    figures["the same after a new adapter, ms"].append(1000 * after)
    return sides


def _begin(side: Deployment, load: Workload) -> float:
    """Return the CPU seconds of the writer and the server until each stream has its row in the table."""
    before, rows = side.of_writing.cpu_seconds(), [f"p0@{pod}" for pod in load.last_seq]
    for message in load.messages:
        side.send(message)
    for start in range(0, len(rows), 500):
        ask = partial(side.server.ask, "HMGET", "kvindex:{table}", *rows[start : start + 500])
        wait_for(lambda ask=ask: all(ask()), "the new streams", 600, 0.05)  # type: ignore[misc]
    return side.of_writing.cpu_seconds() - before


def _scores_after_adapters(side: Deployment, load: Workload) -> tuple[float, float]:
    """Return the scorer's and the server's CPU seconds for a score: as a rule, and after a new adapter."""
    later, usual, after = Workload(16, last_seq=load.last_seq.copy()), list[float](), list[float]()
    body = msgspec.json.encode({"model": MODEL, "token_ids": later.tokens(1024), "limit": 8})
    with Connection(f"{side.scorer.url}/v1/score") as connection:
        for number in range(60):
            adapter = {"lora_name": f"adapter-{number}", "lora_id": number + 1} if number % 2 else {}
            later.send("pod-0", stored_event([number + 1], None, later.tokens(16), 16) | adapter)
            side.send(later.messages[-1])
            wait_for(partial(side.has_written, later.messages[-1:]), "the store")
            before = side.of_scoring.cpu_seconds()
            connection.time_request(body)
            (after if adapter else usual).append(side.of_scoring.cpu_seconds() - before)
    return median(usual), median(after)


def layouts(run: Run, build: Callable[[], Workload]) -> tuple[Figures, Figures]:
    """Memory and scores, beside the key-per-block layout. That runs in this process, with no HTTP or JSON."""
    load, ours, theirs = build(), Figures(list), Figures(list)
    probe = load.probes.get("8k")
    for _ in range(run.rounds):
        with closing(Deployment(None, run.server)) as side:
            of_writer = Meter(side.writer.process.pid)
            memory, resident = _used_memory(side.server), of_writer.resident_bytes()
            side.fill(load.messages)
            ours[MEMORY].append((_used_memory(side.server) - memory) / load.entries)
            ours["writer bytes an entry"].append((of_writer.resident_bytes() - resident) / load.entries)
            if sum(pod["blocks"]["gpu"] for pod in side.scorer.pods()) != load.entries:
                sys.exit("the store holds the wrong number of blocks")
            if probe:
                side.check(probe)
                bodies = [msgspec.json.encode({"model": MODEL, "token_ids": each}) for each in probe.prompts]
                for name, meter in ((SCORE, side.of_scoring), (_SERVERS_PART.format(SCORE), side.of_server)):
                    ours[name].append(1e6 * meter.seconds_per_request(f"{side.scorer.url}/v1/score", bodies))
        with Server(name=run.server) as server:
            for name, value in _key_per_block(load, server):
                theirs[name].append(value)
    return ours, theirs


def _key_per_block(load: Workload, server: Server) -> Iterator[tuple[str, float]]:
    index, memory = KeyPerBlock(server.client), _used_memory(server)
    for message in load.messages:
        index.apply(message)
    yield MEMORY, (_used_memory(server) - memory) / load.entries
    if probe := load.probes.get("8k"):
        both, of_server = Meter(os.getpid(), server.process.pid), Meter(server.process.pid)
        prompts = [array("I", prompt) for prompt in probe.prompts] * 16
        cpu, server_cpu = both.cpu_seconds(), of_server.cpu_seconds()
        if any(index.cached_tokens(prompt) != probe.expected for prompt in prompts):
            sys.exit("the key-per-block layout answered a prompt wrongly")
        yield SCORE, 1e6 * (both.cpu_seconds() - cpu) / len(prompts)
        yield _SERVERS_PART.format(SCORE), 1e6 * (of_server.cpu_seconds() - server_cpu) / len(prompts)


def _used_memory(server: Server) -> int:
    return int(server.ask("INFO", "memory")["used_memory"])


_shared_prompts = partial(workloads.shared_prompts, 16, system_prompts=32, long_prompt=False)

WORKLOADS: dict[str, tuple[str, Callable[[Run], tuple[Figures, Figures]]]] = {
    "8 pods": ("the release", partial(steps, num_pods=8)),
    "64 pods": ("the release", partial(steps, num_pods=64)),
    "cleaning": ("the release", cleaning),
    "new streams": ("the release", new_streams),
    "shared prompts": ("key per block", partial(layouts, build=_shared_prompts)),
    "nothing shared": ("key per block", partial(layouts, build=workloads.nothing_shared)),
}
"""What each is measured against, and what gives the figures of both sides."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--entries", type=int, default=10_000_000, help="of the index in which a pod is cleared"
    )
    parser.add_argument("--server", choices=("valkey-server", "redis-server"), default="valkey-server")
    parser.add_argument(
        "--keep-release", type=Path, metavar="FOLDER", help="build it there, for later runs too"
    )
    flags, missed = parser.parse_args(), False
    with built_release(flags.keep_release) as release:
        print("| workload | figure | kvindex | against | theirs | ratio | target |\n" + "|---" * 7 + "|")
        for name in flags.only or WORKLOADS:
            against, measure = WORKLOADS[name]
            ours, theirs = measure(Run(release, flags.server, flags.rounds, flags.entries))
            for figure, values in ours.items():
                ratio, target = median(theirs[figure] or [0]) / median(values), TARGETS.get((name, figure), 0)
                missed |= ratio < target
                other = (against, spread(theirs[figure]), f"{ratio:.1f}") if ratio else ("", "", "")
                verdict = f"{target}{' MISSED' * (ratio < target)}" if target else ""
                print(f"| {' | '.join((name, figure, spread(values), *other, verdict))} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
