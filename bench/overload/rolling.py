"""A rolling restart of two replicas under keep-alive load."""

from collections.abc import Iterator

from bench.overload.trial import Figure, Store
from tests.support.rolling import roll


def run(store: Store) -> Iterator[Figure]:
    outcomes, statuses = roll(store.url, num_callers=32, drain_seconds=2)
    answered = outcomes.pop("answered")
    yield Figure(
        "requests that failed", f"{outcomes.total()} of {answered + outcomes.total():,}", not outcomes
    )
    yield Figure("exit statuses", str(statuses), statuses == [0, 0])
