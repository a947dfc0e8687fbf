"""A pod clears its cache while a large fleet publishes and callers route without a pause."""

import time
from collections.abc import Iterator

from bench.overload.callers import Elsewhere, route_without_pause, watch_pod
from bench.overload.engines import BLOCK_TOKENS, Engines
from bench.overload.trial import Figure, Store
from tests.support.service import RunningService

_PROMPT = list(range(5000, 5000 + 8 * BLOCK_TOKENS + 1))


def run(
    store: Store,
    num_pods: int = 1000,
    rate: float = 2000,
    num_callers: int = 16,
    seconds: float = 10,
    *,
    is_ordinary: bool = False,
) -> Iterator[Figure]:
    """The clear comes after `seconds`, and is watched for half as long again."""
    with RunningService(f"--store={store.url}") as service, Engines(service.endpoint, num_pods) as engines:
        engines.store(0, _PROMPT[:-1])
        engines.wait_until_applied(service)
        if store.is_shared:
            rate = engines.bearable_rate(service, rate, BLOCK_TOKENS)
        with (
            Elsewhere(watch_pod, service.url, engines.pods[0], _PROMPT) as watcher,
            Elsewhere(route_without_pause, service.url, num_callers) as callers,
        ):
            started = time.monotonic()
            reached = engines.run(rate, seconds, BLOCK_TOKENS)
            cleared = time.monotonic()
            engines.clear(0)
            engines.run(rate, seconds / 2, BLOCK_TOKENS)
            calls, seen = callers.finish(), watcher.finish()
        engines.wait_until_applied(service)
        (last,) = service.score(token_ids=_PROMPT, pods=engines.pods[:1])["pods"]
    wrong = [each.answered - cleared for each in seen if each.cached_tokens and each.is_exact]
    gone = [each.answered - cleared for each in seen if not each.cached_tokens]
    yield Figure("load", f"{num_pods:,} pods, {reached:,.0f} events a second, {num_callers} callers")
    yield Figure(
        "the last exact answer with the old hit",
        f"{max(wrong):+.2f} s from the clear" if wrong else "none, even before the clear",
        max(wrong, default=0) <= 1,
        is_timed=True,
    )
    yield Figure(
        "the first answer without it", f"{gone[0]:+.2f} s" if gone else "after the callers had ended"
    )
    yield Figure("the hit at the end", f"{last['cached_tokens']} tokens", not last["cached_tokens"])
    # Doubting every answer would pass the first check, and be of no use to a router.
    exact = [each.is_exact for each in seen if each.asked > started]
    yield Figure(
        "answers for that pod under load that were exact",
        f"{sum(exact)} of {len(exact)}",
        0 < sum(exact) == len(exact),
        is_timed=True,
    )
    others = calls.outcomes.keys() - {"served", "overloaded"}
    yield Figure("picks served", calls.describe("served"), calls.outcomes["served"] > 0)
    yield Figure(
        "picks with a row that was not exact",
        f"{calls.num_doubted:,} of {calls.outcomes['served']:,}",
        not calls.num_doubted if is_ordinary else None,
        is_timed=True,
    )
    is_unrefused = not calls.outcomes["overloaded"]
    yield Figure("picks refused", calls.describe("overloaded"), is_unrefused if is_ordinary else None, True)
    yield Figure("other errors", ", ".join(others) or "none", not others)


def run_with_crowd(store: Store) -> Iterator[Figure]:
    return run(store, num_callers=512)


def run_ordinary(store: Store) -> Iterator[Figure]:
    """A load that the service can bear, so that nothing may be refused or doubted."""
    return run(store, rate=500, num_callers=2, is_ordinary=True)
