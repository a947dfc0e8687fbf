"""A writer on Valkey is frozen for 8 s, and wakes to a backlog: alone, and then with a standby."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import count
from typing import NamedTuple

from bench.overload.trial import Figure, Store
from kvindex.app.tools.publisher import Publisher
from tests.support.service import RunningService, wait_for

CALM_SECONDS = 3.0
FROZEN_SECONDS = 8.0
AWAKE_SECONDS = 8.0
BACKLOG_STEPS = 3000
STEP_BLOCKS = 128
BLOCK = 16
TICK_SECONDS = 0.05
PROMPT = list(range(BLOCK * int((CALM_SECONDS + FROZEN_SECONDS + AWAKE_SECONDS) / TICK_SECONDS + 2) + 1))


class Answer(NamedTuple):
    """One row of a reply."""

    received: float
    is_exact: bool
    age: float
    """For how long the engine had then held something else."""


class Engine:
    """A publisher that knows when each of its hits for the prompt ceased to be true."""

    def __init__(self, pod: str) -> None:
        self.pod = pod
        self.publisher = Publisher(f"kv@{pod}@m")
        self._blocks = 0
        self._ended: dict[int, float] = {}
        self._other_hashes = count(10**6, STEP_BLOCKS)

    def age_of(self, cached_tokens: int, now: float) -> float:
        blocks = cached_tokens // BLOCK
        return 0.0 if blocks == self._blocks else now - self._ended[blocks]

    def grow(self) -> None:
        """Cache one more block of the prompt."""
        start = self._blocks
        self._store([start + 1], start or None, PROMPT[BLOCK * start : BLOCK * (start + 1)])
        self._ended[start], self._blocks = time.monotonic(), start + 1

    def prefill(self) -> None:
        """Cache another prompt."""
        first = next(self._other_hashes)
        self._store(list(range(first, first + STEP_BLOCKS)), None, [first] * (BLOCK * STEP_BLOCKS))

    def clear(self) -> None:
        self.publisher.publish([{"type": "AllBlocksCleared"}])
        self._ended[self._blocks], self._blocks = time.monotonic(), 0

    def _store(self, hashes: list[int], parent: int | None, tokens: list[int]) -> None:
        event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens, "lora_id": None}
        self.publisher.publish([{"type": "BlockStored", "block_size": BLOCK, "medium": "GPU", **event}])


def run(store: Store) -> Iterator[Figure]:
    if store.is_shared:
        yield from _trial(store, "alone", num_writers=1)
        yield from _trial(store, "with a standby", num_writers=2)


def _trial(store: Store, name: str, num_writers: int) -> Iterator[Figure]:
    growing, cleared = engines = Engine("growing"), Engine("cleared")
    with ExitStack() as exits:
        flags = [f"--store={store.url}", f"--store-prefix=frozen-{num_writers}"]
        scorer = exits.enter_context(RunningService(*flags, "--role=score"))
        flags += [f"--connect={exits.enter_context(closing(each.publisher)).endpoint}" for each in engines]
        writers = []
        for _ in range(num_writers):
            writers.append(exits.enter_context(RunningService(*flags, "--role=ingest")))
            for engine in engines:
                engine.publisher.wait_for_subscriber()
        for seq in range(2):  # A stream that changes hands in the middle of a flush is rightly in doubt.
            for engine in engines:
                engine.grow()
                scorer.wait_for_pod(engine.pod, last_seq=seq, state="live")
            wait_for(
                lambda: len({pod["writer"] for pod in scorer.pods()}) == num_writers, "the writers' shares"
            )
        owner = scorer.wait_for_pod(cleared.pod)["writer"]
        process = next(each.process for each in writers if owner.endswith(f":{each.process.pid}"))
        calm = _watch(scorer, growing, cleared, CALM_SECONDS)
        process.send_signal(signal.SIGSTOP)
        frozen_at = time.monotonic()
        for _ in range(BACKLOG_STEPS // 2):
            growing.prefill()
            cleared.prefill()
        cleared.clear()
        frozen = _watch(scorer, growing, cleared, frozen_at + FROZEN_SECONDS - time.monotonic())
        process.send_signal(signal.SIGCONT)
        woke_at = time.monotonic()
        awake = _watch(scorer, growing, cleared, AWAKE_SECONDS)
    answers = [*calm, *frozen, *awake]
    oldest = max(answer.age for answer in answers if answer.is_exact)
    yield Figure(f"{name}, the oldest exact answer of {len(answers):,}", f"{oldest:.2f} s", oldest <= 1)
    num_doubted = sum(not answer.is_exact for answer in calm)
    yield Figure(f"{name}, not exact before the freeze", f"{num_doubted} of {len(calm):,}", not num_doubted)
    doubted_until = max((answer.received for answer in awake if not answer.is_exact), default=woke_at)
    has_recovered = all(answer.is_exact for answer in awake[-len(engines) :])
    yield Figure(f"{name}, exact again after waking", f"{doubted_until - woke_at:.2f} s", has_recovered)


def _watch(scorer: RunningService, growing: Engine, cleared: Engine, seconds: float) -> list[Answer]:
    """Score without a pause, while one pod's hit grows at every tick."""
    engines, answers = {growing.pod: growing, cleared.pod: cleared}, []
    started = grown = time.monotonic()
    while time.monotonic() - started < seconds:
        if time.monotonic() - grown > TICK_SECONDS:
            growing.grow()
            grown = time.monotonic()
        rows = scorer.score(prompt=PROMPT, pods=list(engines))["pods"]
        now = time.monotonic()
        answers += [
            Answer(now, row["exact"], engines[row["pod"]].age_of(row["cached_tokens"], now)) for row in rows
        ]
    return answers
