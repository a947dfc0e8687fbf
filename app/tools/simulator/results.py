"""The figures by which policies are compared."""

from collections.abc import Sequence

import msgspec
import numpy as np

from kvindex.app.tools.simulator.run import Served


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Result(msgspec.Struct, frozen=True):
    policy: str
    hit_rate: float
    """The share of all prompt tokens that came from a cache."""
    prefill_tokens: int
    load_spread: float
    """The busiest pod's prefill tokens over the mean. 1 is even."""
    ttft_seconds: Percentiles
    requests_by_pod: list[int]
    prefill_tokens_by_pod: list[int]


def summarize(policy: str, served: Sequence[Served], prompt_tokens: int, num_pods: int) -> Result:
    requests, tokens = [0] * num_pods, [0] * num_pods
    for one in served:
        requests[one.pod] += 1
        tokens[one.pod] += one.prefill_tokens
    total = sum(tokens)
    ttft = Percentiles(*np.percentile([one.ttft for one in served], [50, 90, 99]).tolist())
    spread = max(tokens) * num_pods / total
    return Result(policy, 1 - total / prompt_tokens, total, spread, ttft, requests, tokens)
