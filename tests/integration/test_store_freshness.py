"""Freshness through a shared store: an answer that may be over a second old is not exact."""

import asyncio
import json
import signal
import time
from array import array
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvindex.indexer.backends.redis import client, freshness
from kvindex.indexer.backends.redis.freshness import FreshnessJudge, LeaseReading, StoreClock, WriterLevels
from kvindex.indexer.backends.redis.mirror import StreamMirror
from kvindex.indexer.backends.redis.schema import KeyNames, Lease
from kvindex.indexer.ingest.ingestor import FRESH_SECONDS
from kvindex.indexer.scoring.types import Query, Target
from tests.support.proxy import Proxy
from tests.support.redis_servers import Server
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import CLEARED, PROMPT, blocks, removed, stored

pytestmark = pytest.mark.freshness


def answer(scorer, pod="a"):
    (row,) = scorer.score(prompt=PROMPT, pods=[pod])["pods"]
    return row["cached_tokens"], row["exact"]


def answers_until(scorer, last):
    answers = []
    wait_for(lambda: answers.append(answer(scorer)) or answers[-1] == last, f"the answer {last}")
    return set(answers)


def exact_pods(fleet):
    return {
        row.pod for row in fleet._rank(Query(fleet._target("m", None), array("I", PROMPT))).pods if row.exact
    }


@pytest.fixture
def start(own):
    """Starts a scorer, and a writer whose lease outlasts the test. The pod `a` has the prompt."""
    server = own(Server())
    path = own(closing(Proxy(server.url)))

    def starting(kind):
        store = f"--store={path.endpoint.replace('tcp', 'redis')}"
        writer = own(kind(store, "--role=ingest", "--lease-seconds=600"))
        scorer, publisher = (
            own(ThreadService(f"--store={server.url}", "--role=score")),
            writer.publisher("kv@a@m"),
        )
        publisher.publish([stored()])
        scorer.wait_for_pod("a", last_seq=0, state="live")
        answers_until(scorer, (16, True))
        return writer, scorer, publisher, path

    return starting


def test_a_frozen_writers_pods_are_not_exact_until_its_backlog_is_gone(start):
    writer, scorer, publisher, _ = start(RunningService)
    writer.process.send_signal(signal.SIGSTOP)
    for i in range(3000):
        publisher.publish([stored(range(100 + 16 * i, 116 + 16 * i), [i + 1000] * 64)])
    publisher.publish([CLEARED])
    time.sleep(FRESH_SECONDS)
    assert answer(scorer) == (16, False)
    assert scorer.pods()[0]["state"] == "partial"
    writer.process.send_signal(signal.SIGCONT)
    assert (16, True) not in answers_until(scorer, (0, True))


def test_a_writer_that_is_cut_off_is_not_exact_until_it_has_written_what_it_kept(start):
    _, scorer, publisher, path = start(ThreadService)
    path.cut()
    publisher.publish([CLEARED])
    time.sleep(FRESH_SECONDS)
    assert answer(scorer) == (16, False)
    path.mend()
    assert (16, True) not in answers_until(scorer, (0, True))


@pytest.mark.parametrize(("most_named", "still_exact"), [(2, {"c"}), (1, set())])
def test_slow_flushes_spoil_only_their_own_streams_while_they_are_few(
    redis_fleet, monkeypatch, most_named, still_exact
):
    monkeypatch.setattr(freshness, "MOST_NAMED", most_named)
    fleet, may_go_on, flush = redis_fleet(), asyncio.Event(), StreamMirror.flush
    for pod in "abc":
        fleet.send(blocks(0, 2), pod=pod)

    async def held_up(mirror, stream):
        await may_go_on.wait()
        await flush(mirror, stream)

    monkeypatch.setattr(StreamMirror, "flush", held_up)
    fleet.level = False
    for pod in "ab":
        fleet.send(blocks(2, 4), pod=pod)
    fleet.run(asyncio.sleep(FRESH_SECONDS))
    assert exact_pods(fleet) == still_exact
    fleet.level = True
    fleet.call(may_go_on.set)
    wait_for(lambda: exact_pods(fleet) == {"a", "b", "c"}, "all to be exact again")


def test_a_writer_behind_on_its_sockets_costs_no_write_and_no_new_view(redis_fleet, valkey, monkeypatch):
    fleet = redis_fleet()
    fleet.send(stored())
    assert exact_pods(fleet) == {"a"}
    view, table = fleet.scorer.view, KeyNames(fleet.prefix).table
    row = valkey.client.hmget(table, "version", "p0@a", "c0@a")
    fleet._ingestor._transport.put("a message that is never taken")
    fleet.run(asyncio.sleep(FRESH_SECONDS))
    query, trips, exchange = (
        Query(Target("m", "m", None), array("I", PROMPT)),
        [],
        client._Connections.exchange,
    )
    fleet._renew()
    fleet._watching.cancel()

    def counted(self, requests):
        trips.append(self)
        return exchange(self, requests)

    monkeypatch.setattr(client._Connections, "exchange", counted)
    assert [each.exact for each in fleet._rank(query).pods] == [False]
    assert trips.count(fleet.scorer._reading._connections) == 1
    fleet._ingestor._transport.receive()
    assert exact_pods(fleet) == {"a"}
    assert fleet.scorer.view is view
    assert valkey.client.hmget(table, "version", "p0@a", "c0@a") == row


def test_a_request_that_needs_no_block_is_judged_too(redis_fleet):
    fleet = redis_fleet()
    fleet.send(stored())
    query = Query(fleet._target("m", None), array("I", PROMPT), pods=["a"], bypasses_cache=True)
    assert fleet._rank(query).pods[0].exact
    fleet._watching.cancel()
    fleet.run(fleet.backend.leases.session.stop())
    time.sleep(FRESH_SECONDS)
    assert not fleet._rank(query).pods[0].exact


def test_a_store_that_was_set_back_is_not_exact_until_its_writer_has_checked_it(redis_fleet, valkey):
    fleet = redis_fleet()
    fleet.send(stored())
    fleet._renew()
    earlier = {key: valkey.client.dump(key) for key in valkey.client.scan_iter(f"{fleet.prefix}:*")}
    fleet.send(removed(14))
    fleet.run(asyncio.sleep(FRESH_SECONDS))
    for key, data in earlier.items():
        valkey.client.restore(key, 0, data, replace=True)
    answers = []
    while (12, True) not in answers:
        answers.append(((row := fleet.row()).cached_tokens, row.exact))
    assert (16, True) not in answers


def test_a_lease_does_not_grow_with_idle_streams(redis_fleet, valkey):
    fleet, sizes = redis_fleet(), set()
    for pod in range(30):
        fleet.send(stored(), pod=str(pod))
        fleet._renew()
        sizes.add(valkey.client.hstrlen(KeyNames(fleet.prefix).table, "leases"))
    assert len(sizes) == 1


def test_an_older_writer_is_listed_and_judged_by_its_renewals(own):
    server, table = own(Server()), KeyNames("kvindex").table
    writer = own(ThreadService(f"--store={server.url}", "--role=ingest"))
    scorer = own(ThreadService(f"--store={server.url}", "--role=score"))
    scorer.wait_for_pod("a", last_seq=writer.publisher("kv@a@m").publish([stored()]))
    ((writer_id, lease),) = json.loads(server.client.hget(table, "leases")).items()
    writer.stop()
    del lease["level"], lease["levels"], lease["renewed"]

    def renew(**changes):
        lease["until"] = int(1000 * time.time()) + 600_000
        server.client.hset(
            table, mapping={"leases": json.dumps({writer_id: lease | changes}), "version": "v"}
        )
        return answer(scorer)

    wait_for(lambda: renew() == (16, True), "the older writer to be trusted")
    assert renew(is_busy=True) == (16, False)
    renew()
    time.sleep(FRESH_SECONDS)
    assert answer(scorer) == (16, False)
    replicas = scorer.http.get("/v1/overview").json()["replicas"]
    assert [each["role"] for each in replicas if each["version"] is None] == ["ingest"]


SECONDS = st.floats(0, 5)


@given(st.floats(-1e3, 2e9), st.lists(st.tuples(SECONDS, SECONDS, SECONDS), min_size=1))
def test_a_moment_is_never_later_in_the_store_than_it_was(offset, calls):
    clock, now = StoreClock(), 2000.0
    for pause, there, back in calls:
        sent = now + pause
        now = sent + there + back
        clock.note(sent, int(1000 * (sent + there + offset)), now)
        assert 1000 * (now + offset - back) - 3 <= clock.in_store(now) <= 1000 * (now + offset) + 1


def test_a_store_whose_clock_went_back_is_measured_anew():
    clock = StoreClock()
    clock.note(10, 500_000, 10)
    clock.note(11, 100_000, 11)
    assert clock.in_store(12) == 101_000


@pytest.mark.parametrize(
    ("level", "waited", "late"),
    [(9_500, 0, {}), (9_500, 0.5, {"w": None}), (9_000, 0, {"w": None}), (20_000, 0, {"w": None})],
)
def test_a_level_is_judged_by_the_stores_clock_and_the_time_since(level, waited, late):
    reading = LeaseReading({"w": Lease(level=level)}, 10_000, asked=77.0)
    assert FreshnessJudge().late_streams(reading, 77.0 + waited) == late


@given(st.lists(st.floats(0, 99), max_size=2 * freshness.MOST_NAMED))
def test_no_stream_is_given_a_later_level_than_its_own(levels):
    late = {(str(pod), 0): level for pod, level in enumerate(levels)}
    usual, named = WriterLevels.of(100, late)
    assert len(named) <= freshness.MOST_NAMED
    assert all(named.get(name, usual) <= level for name, level in late.items())
