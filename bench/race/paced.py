"""Latency at a fixed rate of requests, while events arrive at a fixed rate too."""

import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from statistics import median, quantiles

from bench import workloads
from bench.meter import Connection
from bench.race.contenders import Contender, Kvindex, running
from bench.race.rounds import Figures, both, fill, no_figures
from bench.workloads import Message, Workload

REQUESTS_A_SECOND, MESSAGES_A_SECOND, SECONDS = 500, 500, 8
GROWING_MESSAGES_A_SECOND = 3000


def latency_during_ingest(rounds: int) -> Figures:
    """8k-token prompts, on the main workload. Each message stores 128 more blocks."""
    figures, load = no_figures(), workloads.shared_prompts(16, 32, long_prompt=False)
    marker, later = load.mark(), Workload(16, last_seq=load.last_seq.copy(), rng=load.rng)
    for _, pod in zip(range(MESSAGES_A_SECOND * SECONDS), cycle(load.last_seq), strict=False):
        later.store(pod, later.tokens(workloads.PREFILL_TOKENS))
    for number in range(rounds):
        with both(load, number) as contenders:
            for contender in contenders:
                fill(contender, load, marker)
            for contender in contenders:
                times = _beside(contender, load.probes["8k"].prompts, later.messages, MESSAGES_A_SECOND)
                figures["median latency, µs"][contender.name].append(1e6 * median(times))
                figures["p99 latency, µs"][contender.name].append(1e6 * quantiles(times, n=100)[-1])
    return figures


def slowest_score_while_growing(load: Workload) -> float:
    """In milliseconds, while kvindex's tables grow from nothing to hold the whole workload."""
    with running(Kvindex, load) as contender:
        return 1000 * max(
            _beside(contender, load.probes["1k"].prompts, load.messages, GROWING_MESSAGES_A_SECOND)
        )


def _beside(
    contender: Contender, prompts: Sequence[Sequence[int]], messages: Sequence[Message], rate: float
) -> list[float]:
    """The client has a process of its own, so that sending events does not delay it."""
    bodies, count = (
        [contender.body(prompt) for prompt in prompts],
        int(len(messages) / rate * REQUESTS_A_SECOND),
    )
    with ProcessPoolExecutor(1, get_context("spawn")) as client:
        client.submit(_ask, contender.url, bodies, 20).result()
        asking = client.submit(_ask, contender.url, bodies, count)
        for message, _ in zip(messages, _moments(rate, 1), strict=False):
            contender.send(message)
        return asking.result()


def _ask(url: str, bodies: Sequence[bytes], count: int) -> list[float]:
    """A request that had to wait for the one before it is timed from when it was due."""
    times, free_at = [], 0.0
    with Connection(url) as connection:
        for _, body, due in zip(range(count), cycle(bodies), _moments(REQUESTS_A_SECOND, 2), strict=False):
            times.append(max(0.0, free_at - due) + connection.time_request(body))
            free_at = time.perf_counter()
    return times


def _moments(rate: float, seed: int) -> Iterator[float]:
    """Sleeps until each arrival of a Poisson process, and yields its time."""
    rng, due = random.Random(seed), time.perf_counter()
    while True:
        due += rng.expovariate(rate)
        time.sleep(max(0.0, due - time.perf_counter()))
        yield due
