"""A fleet prefills as fast as it can while callers route without a pause."""

import time
from collections import Counter
from collections.abc import Iterator

from bench.overload.callers import Elsewhere, route_without_pause
from bench.overload.engines import PREFILL_TOKENS, Engines
from bench.overload.trial import Figure, Store
from tests.support.service import RunningService


def run(store: Store, num_pods: int = 200, rate: float = 1500, seconds: float = 45) -> Iterator[Figure]:
    with RunningService(f"--store={store.url}") as service, Engines(service.endpoint, num_pods) as engines:
        engines.wait_until_applied(service)
        if store.is_shared:
            rate = engines.bearable_rate(service, rate, PREFILL_TOKENS)
        with Elsewhere(route_without_pause, service.url, 4) as callers:
            reached = engines.run(rate, seconds, PREFILL_TOKENS)
            backlog = service.metric("kvindex_ingest_backlog_seconds")
            calls = callers.finish()
        engines.wait_until_applied(service)
        time.sleep(1)  # A pod that was only behind has time to say that it no longer is.
        states = Counter(row["state"] for row in service.pods())
        lost = sum(engines.num_sent) - round(service.metric("kvindex_stream_messages_total"))
    yield Figure(
        "load", f"{num_pods} pods, {reached:,.0f} prefill steps a second for {seconds:g} s, 4 callers"
    )
    yield Figure("messages lost", f"{lost:,} of {sum(engines.num_sent):,}", not lost)
    yield Figure("pods at the end", str(dict(states)), states == {"live": num_pods})
    yield Figure("ingest's backlog as the load ended", f"{backlog:.2f} s")
    yield Figure("picks served", calls.describe("served"), calls.outcomes["served"] > 0)
    yield Figure("picks refused", calls.describe("overloaded"))
