"""The cost of a shared store's writes: streams share scripts, and a sweep costs what its pod held."""

import asyncio
import random
import time
from array import array

import msgspec
import pytest

from kvindex.indexer.backends.redis.beats import Beats
from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, KeyNames
from kvindex.indexer.backends.redis.shard_writes import ShardWriter
from kvindex.indexer.backends.redis.shards import _holders
from kvindex.indexer.backends.redis.slots import Slots
from kvindex.indexer.index.ledger.journal import KeyChanges
from kvindex.indexer.index.stream import Contact
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.settings import IngestSettings
from tests.support.wire import CLEARED, removed, stored

OURS, THEIRS = list(range(4 * 5000 + 1)), [*range(400), *[7] * 401]
"""The prompts of two pods, which share their first 100 blocks."""
PLACE = "GPU", 0


@pytest.fixture(autouse=True)
def quick_audits(set_timing):
    set_timing(store_tick=0.02, audit=0)


def count_calls(server, command):
    return server.client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


def shard_fields(server, fleet):
    return {f: v for key in KeyNames(fleet.prefix).shards for f, v in server.client.hgetall(key).items()}


def blocks_in(server, fleet):
    fields = shard_fields(server, fleet).items()
    return {int.from_bytes(field, "little"): _holders(value) for field, value in fields if len(field) == 8}


def is_freed(server, fleet, slot):
    return not any(server.client.hexists(key, f"token{slot:07}") for key in KeyNames(fleet.prefix).shards)


def open_slots(fleet, count):
    leases = fleet.backend.leases
    slots = [Slots(leases.session, leases.slots) for _ in range(count)]
    fleet.run(together(each.open(PLACE) for each in slots))
    return slots


async def together(works):
    return await asyncio.gather(*works)


@pytest.mark.parametrize("seed", range(3))
def test_writes_that_share_scripts_give_what_they_would_one_key_at_a_time(redis_fleet, valkey, seed):
    fleet, rng = redis_fleet(), random.Random(seed)
    slots, expected = open_slots(fleet, 40), {}
    pool = [0, *(rng.getrandbits(64) for _ in range(300))]
    for _ in range(5):
        writes = []
        for each in slots:
            keys = array("Q", rng.choices(pool, k=rng.choice([0, 1, 6, 200, 4000])))
            writes.append(changes := KeyChanges(keys, bytearray(rng.choices([0, 1], k=len(keys)))))
            bit = 1 << each.by_place[PLACE].number
            for key, is_gain in zip(*changes, strict=True):
                expected[key] = expected.get(key, 0) & ~bit | bit * is_gain
        fleet.run(together(each.write(PLACE, own) for each, own in zip(slots, writes, strict=True)))
        assert blocks_in(valkey, fleet) == {key: bits for key, bits in expected.items() if key and bits}


def test_a_full_batch_may_lie_in_one_shard(redis_fleet, valkey):
    fleet = redis_fleet()
    (slots,) = open_slots(fleet, 1)
    fleet.run(slots.write(PLACE, KeyChanges.of(array("Q", range(1, 7001)), is_gain=True)))
    assert blocks_in(valkey, fleet) == dict.fromkeys(range(1, 7001), 1)


def test_a_refused_write_and_a_repeated_one_change_nothing_and_spoil_no_other(redis_fleet, valkey):
    fleet = redis_fleet()
    refused, repeated, sound = (each.by_place[PLACE] for each in open_slots(fleet, 3))
    shards, key = fleet.backend.leases.slots.shards, 5 << SHARD_SHIFT
    gain, loss = (KeyChanges.of(array("Q", [key]), is_gain=is_gain) for is_gain in (True, False))
    assert fleet.run(shards.write(repeated, gain))
    refused.writes[5], repeated.writes[5] = 7, 0
    writes = shards.write(refused, gain), shards.write(repeated, loss), shards.write(sound, gain)
    assert fleet.run(together(writes)) == [False, True, True]
    assert blocks_in(valkey, fleet) == {key: 1 << repeated.number | 1 << sound.number}


def test_streams_that_change_together_share_one_script_a_shard(redis_fleet, monkeypatch):
    fleet, pods, scripts = redis_fleet(), [f"pod-{number}" for number in range(32)], []
    for pod in pods:
        fleet.send(stored([1], OURS[:4]), pod=pod)
    client = fleet.backend.leases.session.client
    run = client.run
    monkeypatch.setattr(client, "run", lambda calls: scripts.extend(calls) or run(calls))
    fleet.call(lambda: [fleet._receive(*step(fleet, pod)) for pod in pods])
    assert fleet.cached(OURS) == dict.fromkeys(pods, 84)
    assert sum(b"\r\nwrite\r\n" in call.packed for call in scripts) <= SHARDS
    assert sum(b"\r\npublish\r\n" in call.packed for call in scripts) == 1


def step(fleet, pod):
    payload = msgspec.msgpack.encode([time.time(), [stored(range(2, 22), OURS[4:84], parent=1)], 0])
    return fleet.index.find(pod, 0).origin, 1, payload


def busy_fleet(redis_fleet, set_timing):
    """Make a fleet whose pod has spent its flushes, and has a small change that waits for a slow beat."""
    set_timing(slow_beat=10**9)
    fleet = redis_fleet()
    fleet.send(stored([1], OURS[:4]))
    fleet.send(stored([2], OURS[4:8], parent=1))
    fleet.level = False
    fleet.send(stored([3], OURS[8:12], parent=2))
    fleet.run(asyncio.sleep(0.05))
    assert fleet.cached(OURS) == {"a": 8}
    return fleet


@pytest.mark.parametrize(
    ("event", "cached"),
    [
        (stored(range(4, 260), OURS[12:1036], parent=3), 1036),
        (removed(*range(3, 259)), 8),
        (CLEARED, 0),
        (stored([9], OURS[:4], parent=77), 12),
        (stored([9], OURS[:4], lora_name="new", lora_id=1), 12),
    ],
    ids=["a prefill", "a large eviction", "a clear", "a new doubt", "a new adapter"],
)
def test_a_change_that_matters_to_a_pick_does_not_wait_for_a_slow_beat(
    redis_fleet, set_timing, event, cached
):
    fleet = busy_fleet(redis_fleet, set_timing)
    fleet.send(event)
    fleet.until(lambda: not any(fleet.backend.leases.unwritten))
    assert (fleet.row(OURS).cached_tokens, fleet.status().last_seq) == (cached, 3)


def test_a_change_that_waits_holds_back_the_level_and_is_written_at_a_stop(redis_fleet, set_timing):
    fleet = busy_fleet(redis_fleet, set_timing)
    leases, waited = fleet.backend.leases, time.monotonic() - 0.05
    levels = fleet.run(leases.levels(fleet._ingestor))
    assert min([levels.usual, *levels.named.values()]) < waited
    assert leases.overdue_seconds == 0 < leases.lag_seconds
    fleet.hand_over()
    assert fleet.cached(OURS) == {"a": 12}


def test_a_decoding_pod_s_last_step_is_written_with_no_further_event(redis_fleet):
    fleet = redis_fleet()
    for block in range(8):
        fleet.level = block < 7
        fleet.send(stored([block + 1], OURS[4 * block : 4 * block + 4], parent=block or None))
    fleet.until(lambda: not any(fleet.backend.leases.unwritten))
    assert fleet.cached(OURS) == {"a": 32}


def test_a_stream_whose_waits_gather_nothing_stops_waiting(redis_fleet, set_timing, monkeypatch):
    set_timing(slow_beat=0.4)
    fleet, waits, next_slow = redis_fleet(), [], Beats.next_slow
    monkeypatch.setattr(Beats, "next_slow", lambda beats: waits.append(beats) or next_slow(beats))
    fleet.level = False
    for block in range(24):
        fleet.send(stored([block + 1], OURS[4 * block : 4 * block + 4], parent=block or None))
        fleet.call(fleet.backend.leases.note_changes)
        fleet.until(lambda: not any(fleet.backend.leases.unwritten))
    assert fleet.cached(OURS) == {"a": 96}
    assert 1 <= len(waits) < 12


def test_a_stream_that_is_forgotten_as_it_is_taken_over_leaves_no_lag(redis_fleet, monkeypatch):
    fleet = redis_fleet()
    fleet.send(stored([1], OURS[:4]))
    fleet.call(fleet.index.find("a", 0).set_contact, Contact.DOWN)
    monkeypatch.setattr(type(fleet._ingestor), "adopt", Ingestor.adopt)
    monkeypatch.setattr("tests.support.redis_fleet.IngestSettings", lambda: IngestSettings(forget_seconds=5))
    fleet.hand_over()
    while fleet.statuses():
        fleet.run(asyncio.sleep(0.01))
    assert fleet.backend.leases.lag_seconds == 0


def test_slots_that_are_opened_together_share_their_scripts(redis_fleet, valkey):
    fleet, before = redis_fleet(), count_calls(valkey, "evalsha")
    slots = open_slots(fleet, 500)
    assert len({each.by_place[PLACE].number for each in slots}) == 500
    assert count_calls(valkey, "evalsha") - before < 500


def clear(fleet, _):
    fleet.send(removed(4999), CLEARED, stored([1], OURS[:4]), CLEARED)


def restart(fleet, _):
    fleet.send(seq=0)


def delete_at_the_writer(fleet, _):
    fleet.remove("a")


def delete_at_a_scorer(fleet, _):
    fleet.run(fleet.scorer.delete({"a": ()}))


def delete_and_hear_more(fleet, _):
    fleet.run(fleet.scorer.delete({"a": ()}))
    fleet.send(removed(4999))


def delete_during_a_flush(fleet, monkeypatch):
    write, is_written = ShardWriter.write, []

    async def write_and_hang(shards, state, changes):
        await write(shards, msgspec.structs.replace(state, writes=list(state.writes)), changes)
        is_written.append(True)
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "write", write_and_hang)
        fleet.level = False
        fleet.send(stored([-1], [9] * 4), removed(*range(4999, 500, -1)))
        fleet.until(lambda: is_written)
    fleet.remove("a")


def restart_under_the_next_writer(fleet, _):
    fleet.hand_over()
    fleet.send(seq=0)


def restart_before_the_next_writer_has_read_the_table(fleet, _):
    fleet.hand_over()
    fleet.backend.leases.drop(("a", 0))
    fleet.backend.leases.session.forget_contents()
    fleet.send(seq=0)


def forget(fleet, monkeypatch):
    with_no_writer(fleet, monkeypatch)
    fleet.replicator._forget_seconds = 0


def delete_with_no_writer(fleet, monkeypatch):
    with_no_writer(fleet, monkeypatch)
    fleet.remove("a")


def delete_with_no_writer_at_a_scorer(fleet, monkeypatch):
    with_no_writer(fleet, monkeypatch)
    fleet.run(fleet.scorer.delete({"a": ()}))


def vanish_with_no_writer(fleet, monkeypatch):
    with_no_writer(fleet, monkeypatch)
    fleet.run(fleet.backend.remove("a"))


def with_no_writer(fleet, monkeypatch):
    endpoint = fleet.index.find("a", 0).origin.endpoint
    monkeypatch.setattr(type(fleet._ingestor), "follows", lambda _, other: other not in ("", endpoint))
    fleet.hand_over()
    fleet.until(lambda: fleet.index.find("b", 0))


@pytest.mark.parametrize(
    "end",
    [
        *(clear, restart, restart_under_the_next_writer, restart_before_the_next_writer_has_read_the_table),
        *(delete_at_the_writer, delete_at_a_scorer, delete_and_hear_more, delete_during_a_flush),
        *(forget, delete_with_no_writer, delete_with_no_writer_at_a_scorer, vanish_with_no_writer),
    ],
)
def test_a_pods_blocks_are_swept_with_no_scan(redis_fleet, valkey, monkeypatch, end):
    fleet, scans = redis_fleet(), count_calls(valkey, "hscan")
    fleet.send(stored(range(200), THEIRS[:-1]), pod="b")
    theirs = blocks_in(valkey, fleet)
    fleet.send(stored(range(4000), OURS[:16_000]))
    fleet.send(stored(range(4000, 5000), OURS[16_000:-1], parent=3999))
    end(fleet, monkeypatch)
    fleet.until(lambda: is_freed(valkey, fleet, 1))
    assert blocks_in(valkey, fleet) == theirs
    assert count_calls(valkey, "hscan") == scans
    fleet.until(lambda: not fleet.backend.leases.slots._remains)


def test_only_a_shard_that_a_dead_writer_left_ahead_of_its_ledger_is_scanned(redis_fleet, valkey):
    fleet = redis_fleet()
    fleet.send(stored(range(200), THEIRS[:-1]))
    names, blocks, scans = KeyNames(fleet.prefix), blocks_in(valkey, fleet), count_calls(valkey, "hscan")
    earlier = {key: valkey.client.dump(key) for key in (names.table, names.ledger(("a", 0)))}
    fleet.send(stored([-1], [9] * 4))

    def set_back():
        for key, data in earlier.items():
            valkey.client.restore(key, 0, data, replace=True)
        valkey.client.hset(names.table, "leases", "{}")

    fleet.hand_over(set_back)
    fleet.until(lambda: is_freed(valkey, fleet, 0))
    assert blocks_in(valkey, fleet) == dict.fromkeys(blocks, 0b10)
    assert count_calls(valkey, "hscan") == scans + 1


def test_a_shard_that_is_set_back_before_its_sweep_is_scanned(redis_fleet, valkey):
    fleet = redis_fleet()
    fleet.send(stored(range(200), THEIRS[:-1]))
    shard = KeyNames(fleet.prefix).shards[3]
    earlier = valkey.client.dump(shard)
    fleet.send(removed(*range(199, 0, -1)))
    valkey.client.restore(shard, 0, earlier, replace=True)
    fleet.remove("a")
    fleet.until(lambda: is_freed(valkey, fleet, 0))
    assert blocks_in(valkey, fleet) == {}
