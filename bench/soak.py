"""Runs 200 pods with steady eviction, and watches the service's resident memory.

Exits with status 1 if an answer is wrong, or if memory varies by more than 10% after the warm-up.
"""

import argparse
import random
import sys
import time
from collections import deque
from contextlib import ExitStack, closing
from itertools import count
from tempfile import TemporaryDirectory

from bench.meter import Meter
from bench.workloads import MODEL, VOCABULARY
from kvindex.app.tools.engine import removed_event, stored_event
from kvindex.app.tools.publisher import Publisher
from tests.support.engine import ReplayingPublisher
from tests.support.service import RunningService

PODS = 200
PROMPT_BLOCKS = 32
PROMPTS_HELD = 160
MESSAGES_A_SECOND = 500
REPLACE_SECONDS = 10
WARM_UP_SECONDS = 180
MOST_SPREAD = 1.1

_rng = random.Random(1)
_numbers = count()


class Pod:
    """One in ten has a replay socket, and loses one message in a hundred."""

    def __init__(self, service: RunningService) -> None:
        number = next(_numbers)
        self.name = f"pod-{number}"
        topic = f"kv@{self.name}@{MODEL}"
        self.engine = Publisher(topic) if number % 10 else ReplayingPublisher(topic, buffer_steps=200)
        self.prompt: list[int] = []
        self._held: deque[list[int]] = deque()
        source = {"endpoint": self.engine.endpoint, "replay": getattr(self.engine, "replay", None)}
        service.http.post("/v1/pods", json=source).raise_for_status()
        self.engine.wait_for_subscriber()

    def serve(self) -> None:
        self.prompt = _rng.choices(range(VOCABULARY), k=16 * PROMPT_BLOCKS + 1)
        self._held.append([_rng.getrandbits(64) for _ in range(PROMPT_BLOCKS)])
        events = [stored_event(self._held[-1], None, self.prompt[:-1], 16)]
        if len(self._held) > PROMPTS_HELD:
            events.insert(0, removed_event(self._held.popleft()))
        if isinstance(self.engine, ReplayingPublisher) and _rng.random() < 0.01:
            self.engine.lose(events)
        else:
            self.engine.publish(events)

    def check(self, service: RunningService) -> None:
        status = service.wait_for_pod(self.name, last_seq=self.engine.next_seq - 1, state="live")
        rows = service.score(model=MODEL, token_ids=self.prompt)["pods"]
        answer = [(row["pod"], row["cached_tokens"]) for row in rows], status["blocks"]["gpu"]
        if answer != ([(self.name, 16 * PROMPT_BLOCKS)], PROMPT_BLOCKS * len(self._held)):
            sys.exit(f"{self.name} was answered wrongly")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes
    with (
        TemporaryDirectory() as folder,
        RunningService(f"--snapshot={folder}/index") as service,
        ExitStack() as exits,
    ):
        meter, pods, sizes = Meter(service.process.pid), deque(Pod(service) for _ in range(PODS)), []
        started, sent = time.monotonic(), 0
        for turn in count(1):
            while (now := time.monotonic() - started) < turn * REPLACE_SECONDS:
                time.sleep(max(0, sent / MESSAGES_A_SECOND - now))
                (pod := pods[sent % PODS]).serve()
                sent += 1
                if sent % 10 == 0:
                    service.score(model=MODEL, token_ids=pod.prompt)
            oldest = pods.popleft()
            with closing(oldest.engine):
                oldest.check(service)
                service.http.delete(f"/v1/pods/{oldest.name}").raise_for_status()
            pods.append(Pod(service))
            entries = service.metric("kvindex_entries")
            if now > WARM_UP_SECONDS:
                sizes.append(meter.resident_bytes() / 2**20)
            if now >= seconds:
                break
        for pod in pods:
            exits.callback(pod.engine.close)
            pod.serve()
        for pod in pods:
            pod.check(service)
    ratio = max(sizes) / min(sizes)
    print(f"{sent:,} messages in {now:.0f} s, {turn} pods replaced, {entries:,.0f} entries at the end")
    print(f"resident MiB after the warm-up: {sizes[0]:.1f} first, {sizes[-1]:.1f} last")
    print(
        f"most / least: {ratio:.3f}, against {MOST_SPREAD}: {'holds' if ratio <= MOST_SPREAD else 'MISSED'}"
    )
    return int(ratio > MOST_SPREAD)


if __name__ == "__main__":
    sys.exit(main())
