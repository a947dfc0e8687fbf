"""The built-in workloads: seeded chats, and the fleets that they are meant for."""

import math
import random
from array import array
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.trace import Trace
from kvindex.app.tools.simulator.workload import TraceRequest
from kvindex.errors import SettingError

_TOKENS_PER_ID = 32
_LONGEST_PROMPT = 48_000
_READING_SPEED = 25
"""Tokens of a reply that pass each second before its user starts on the next turn."""


class Chats(NamedTuple):
    """Chats that start at random times. Each turn repeats the chat so far. Lengths are means, in tokens."""

    about: str
    fleet: Mapping[str, float]
    """The assumptions that differ from the defaults."""
    rate: float
    """New chats a second."""
    seconds: float
    system_tokens: int
    message_tokens: int
    output_tokens: int
    turns: float = 1
    tenants: int = 1
    """Each has its own system prompt. The nth has 1/n of the first one's traffic."""
    pause_seconds: float = 10

    def trace(self, seed: int, fleet: Assumptions) -> Trace:
        """Make the requests. Raises SettingError if one does not fit in a pod's cache."""
        rng, ids = random.Random(seed), count()

        def text(num_tokens: float) -> "array[int]":
            return array("I", (next(ids) for _ in range(math.ceil(num_tokens / _TOKENS_PER_ID))))

        def length(mean: int) -> int:
            return math.ceil(rng.gammavariate(2, mean / 2))

        systems = [text(self.system_tokens) for _ in range(self.tenants)]
        shares = [1 / (1 + number) for number in range(self.tenants)]
        requests, start = [], 0.0
        while start < self.seconds:
            now, (prompt,) = start, rng.choices(systems, shares)
            while now < self.seconds:
                prompt, output_tokens = prompt + text(length(self.message_tokens)), length(self.output_tokens)
                num_tokens = len(prompt) * _TOKENS_PER_ID
                requests.append(TraceRequest(now, prompt, num_tokens, output_tokens, _TOKENS_PER_ID))
                if rng.random() < 1 / self.turns or num_tokens > _LONGEST_PROMPT:
                    break
                prompt = prompt + text(output_tokens)
                now += output_tokens / _READING_SPEED + rng.expovariate(1 / self.pause_seconds)
            start += rng.expovariate(self.rate)
        longest = max(request.prompt_tokens + request.output_tokens for request in requests)
        if fleet.blocks_for(longest) > fleet.cache_blocks:
            raise SettingError(
                f"--cache-tokens is too small for this workload's request of {longest:,} tokens"
            )
        requests.sort(key=lambda request: request.arrival)
        return Trace(requests, None, {}, [f"{self.about} The seed is {seed}."], [])


WORKLOADS = {
    "hot-prefix": Chats(
        "Single turns, 60 a second, share one system prompt of 2,048 tokens.",
        {},
        rate=60,
        seconds=50,
        system_tokens=2048,
        message_tokens=200,
        output_tokens=100,
    ),
    "scale-up": Chats(
        "Short chats share a system prompt of 4,096 tokens, and empty pods join the fleet.",
        {"pods": 5, "late_pods": 2, "join_seconds": 60},
        rate=5,
        seconds=200,
        system_tokens=4096,
        message_tokens=600,
        output_tokens=200,
        turns=3,
    ),
    "small-caches": Chats(
        "Long chats share a system prompt of 4,096 tokens, and a few fill a pod's cache.",
        {"pods": 4, "cache_tokens": 100_000},
        rate=0.14,
        seconds=1500,
        system_tokens=4096,
        message_tokens=1000,
        output_tokens=400,
        turns=10,
    ),
    "restart": Chats(
        "Chats share four system prompts of 4,096 tokens, and one pod restarts.",
        {"pods": 4, "restart_seconds": 100},
        rate=2,
        seconds=300,
        system_tokens=4096,
        message_tokens=600,
        output_tokens=200,
        turns=5,
        tenants=4,
    ),
    "routers": Chats(
        "Chats share 16 system prompts of 2,048 tokens, and go through several routers.",
        {"routers": 4},
        rate=4,
        seconds=180,
        system_tokens=2048,
        message_tokens=1000,
        output_tokens=200,
        turns=5,
        tenants=16,
    ),
}
