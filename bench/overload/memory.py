"""30 stalled uploads of 60 MiB, one text of 60 MiB and 300 abandoned chats of 4 MiB, all at once."""

from collections.abc import Iterator

from bench.overload.trial import Figure, Store
from tests.support.hoarding import Pressure, press
from tests.support.recorded import SMOL
from tests.support.service import RunningService

MIB = 2**20


def run(store: Store) -> Iterator[Figure]:
    with RunningService(f"--store={store.url}", f"--tokenizer=m={SMOL}") as service:
        outcome = press(service, Pressure(30, 60 * MIB, 300, 4 * MIB))
    peak, small = outcome.peak_bytes / MIB, outcome.small_statuses
    yield Figure("the peaks of all our processes, added up", f"{peak:,.0f} MiB", peak < 1024)
    yield Figure("most bodies seen in memory", f"{outcome.most_buffered_bytes / MIB:.0f} MiB")
    yield Figure("small scores answered", f"{small[200]} of {small.total()}", small[200] == small.total())
    yield Figure(
        "the slowest, timed among 330 sending threads", f"{1000 * outcome.slowest_small_seconds:.0f} ms"
    )
    yield Figure("statuses of the long text", str(outcome.text_statuses), outcome.text_statuses[-1] == 413)
    answer = f"{outcome.next_chat_status} after {outcome.next_chat_seconds:.1f} s"
    yield Figure("the next caller's long chat", answer, outcome.next_chat_status == 200)
