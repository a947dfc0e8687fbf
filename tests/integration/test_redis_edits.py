"""The cost of a shared store's table follows what has changed, and the answers are as if all were read."""

import asyncio
import random
from array import array

import pytest

from kvindex import tasks
from kvindex.indexer.backends.redis import audit
from kvindex.indexer.backends.redis import table as table_module
from kvindex.indexer.backends.redis.backend import RedisBackend
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.types import Query, Target
from tests.support.wire import CLEARED, PROMPT, stored

QUERY = Query(Target("m", "m", None), array("I", PROMPT))


@pytest.fixture
def whole_readings(monkeypatch):
    """The clients that have read the whole table, once for each time."""
    readers, contents = [], StreamTable.contents
    monkeypatch.setattr(
        StreamTable, "contents", lambda table: readers.append(table._client) or contents(table)
    )
    return readers


def rows(fleet, scorer):
    fleet.run(fleet.replicator.keep_lease())
    return [(row.pod, row.cached_tokens, row.state, row.exact) for row in fleet.run(scorer.rank(QUERY)).pods]


def rows_of_a_new_scorer(fleet):
    scorer = RedisBackend(fleet._connect, fleet.prefix, LocalIndex(fleet.index.settings), None)
    try:
        return rows(fleet, scorer)
    finally:
        fleet.run(scorer.close())


@pytest.mark.parametrize("seed", range(3))
def test_a_view_that_follows_the_edits_answers_as_a_new_one(redis_fleet, whole_readings, seed):
    fleet, rng = redis_fleet(), random.Random(seed)
    fleet.send(stored(), pod="first")
    rows(fleet, fleet.scorer)
    whole_readings.clear()
    for step in range(1, 40):
        pod = rng.choice("abcd")
        match rng.choice(["store", "store", "clear", "gap", "remove"]):
            case "store":
                fleet.send(stored(), pod=pod)
            case "clear":
                fleet.send(CLEARED, pod=pod)
            case "gap":
                fleet.send(stored(), pod=pod, seq=100 * step)
            case "remove":
                fleet.remove(pod)
        assert rows(fleet, fleet.scorer) == rows_of_a_new_scorer(fleet)
    assert fleet.scorer._reading not in whole_readings


@pytest.mark.parametrize("edits_after", [0, 1])
def test_an_edit_by_a_release_that_notes_none_is_not_passed_over(redis_fleet, valkey, edits_after):
    fleet = redis_fleet()
    for pod in "ab":
        fleet.send(stored(), pod=pod)
    assert len(rows(fleet, fleet.scorer)) == 2
    table = StreamTable(fleet.scorer._reading, KeyNames(fleet.prefix))
    known = fleet.run(table.header())
    assert fleet.run(table.edited_since(known)).names == set()
    valkey.client.hset(KeyNames(fleet.prefix).table, "version", "older")
    if edits_after:
        fleet.send(stored(), pod="c")
    assert fleet.run(table.edited_since(known)) is None


@pytest.mark.parametrize(("count", "can_tell"), [(500, True), (520, False)])
def test_a_reader_that_the_ring_has_lapped_is_told_so(redis_fleet, count, can_tell):
    fleet = redis_fleet()
    table = StreamTable(client := fleet.scorer._reading, KeyNames(fleet.prefix))
    known, names = fleet.run(table.header()), {(f"pod {number}", 0) for number in range(count)}
    fleet.run(client.run([table.acquire(name, None, "somebody") for name in names]))
    edits = fleet.run(table.edited_since(known))
    assert (edits and edits.owners.keys()) == (names if can_tell else None)


def test_a_large_writer_audits_few_streams_until_one_shows_a_loss(
    redis_fleet, valkey, whole_readings, monkeypatch
):
    fleet = redis_fleet()
    for number in range(40):
        fleet.send(stored(), pod=f"pod-{number}")
    monkeypatch.setattr(audit, "STREAMS_AN_AUDIT", 0.01)
    auditor, names = audit.Auditor(fleet.backend.leases), KeyNames(fleet.prefix)
    assert fleet.run(auditor.audit(in_full=False)).stamps
    assert fleet.run(auditor.audit(in_full=False)).stamps is None
    valkey.client.delete(names.shards[3], names.ledger(("pod-0", 0)))
    fleet.until(lambda: fleet.backend.leases.slots.num_rewrites >= 40)
    fleet.until(lambda: valkey.client.exists(names.ledger(("pod-0", 0))))


def test_the_reports_of_a_large_fleet_are_decoded_a_slice_in_each_turn(redis_fleet, valkey, monkeypatch):
    fleet = redis_fleet()
    fleet.send(stored())
    key, counts, decode = KeyNames(fleet.prefix).table, [0], table_module._decode
    row = {kind: valkey.client.hget(key, f"{kind}0@a") for kind in "cp"} | {"o": "1 nobody"}
    valkey.client.hset(key, mapping={f"{kind}{rank}@b": row[kind] for kind in row for rank in range(4000)})

    def counting(*arguments):
        counts[-1] += 1
        return decode(*arguments)

    async def report():
        reporting = asyncio.create_task(fleet.scorer.reports())
        while not reporting.done():
            counts.append(0)
            await asyncio.sleep(0)
        return reporting.result()

    fleet.run(fleet.replicator.aclose())
    fleet._watching.cancel()
    monkeypatch.setattr(table_module, "_decode", counting)
    assert len(fleet.run(report())) == 4001
    assert sum(counts) > 8000
    assert max(counts) <= 2 * SLICE_STREAMS


def test_a_writers_task_that_fails_is_logged_and_counted(redis_fleet, caplog):
    fleet, before = redis_fleet(), tasks.restarts["writer"]

    async def fail():
        raise OSError(24, "Too many open files")

    fleet.call(fleet.backend.leases.session.spawn, fail())
    fleet.until(lambda: tasks.restarts["writer"] == before + 1)
    assert "the task 'writer' failed, and is restarted: Too many open files" in caplog.text
