"""Seeded traces."""

import json
import random
from array import array
from itertools import count

from kvindex.app.tools.simulator.workload import TraceRequest

MOONCAKE = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}


def chats(num_requests=400, rate=6.0, seed=0):
    """Mooncake's lines for conversations that share a system prompt, and grow with each turn."""
    generator, ids = random.Random(seed), count(1)
    open_chats, lines, now = [], [], 0.0
    for _ in range(num_requests):
        now += generator.expovariate(rate)
        is_next_turn = len(open_chats) > 20 and generator.random() < 0.7
        history = open_chats.pop(generator.randrange(len(open_chats))) if is_next_turn else [0]
        hashes = history + [next(ids) for _ in range(generator.randint(2, 12))]
        if len(hashes) < 40:
            open_chats.append(hashes[:-1])
        lines.append(
            {
                "timestamp": round(1000 * now),
                "input_length": 512 * len(hashes) - generator.randrange(512),
                "output_length": generator.randint(1, 200),
                "hash_ids": hashes,
            }
        )
    return lines


def branching_prompts(seed, number=300):
    """Short prompts, each of which repeats some of an earlier one."""
    generator = random.Random(seed)
    prompts = [[1]]
    for _ in range(number):
        start = generator.choice(prompts[-30:])[: generator.randrange(50)]
        prompts.append(
            start + [generator.randrange(2**32) for _ in range(generator.randrange(not start, 30))]
        )
    return prompts


def request(arrival, ids, output_tokens=1, salt=None):
    return TraceRequest(arrival, array("I", ids), len(ids), output_tokens, salt=salt)


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
