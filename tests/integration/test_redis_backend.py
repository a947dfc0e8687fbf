"""What only a shared store has: cleaning, repair, round trips, formats, logins and URLs."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest

from kvindex.errors import SettingError, StoreError
from kvindex.indexer.backends.redis import client
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.index.ledger import tables
from kvindex.indexer.scoring.types import Query, Target
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.redis_servers import Cluster, Server
from tests.support.refusal import refusal
from tests.support.saved_streams import assert_goes_on
from tests.support.service import wait_for
from tests.support.wire import CLEARED, HASHES, PROMPT, blocks, removed, stored, tokenless

FORMAT_1 = ROOT / "tests" / "formats" / "redis-1.msgpack"
LONG = list(range(4 * 6000 + 1))


@pytest.fixture(autouse=True)
def quick_audits(set_timing):
    set_timing(store_tick=0.02, audit=0)


def keys_of(server, fleet):
    return set(server.client.scan_iter(f"{fleet.prefix}:*"))


def fields_of(server, fleet):
    return [field for key in KeyNames(fleet.prefix).shards for field in server.client.hkeys(key)]


def count_blocks(server, fleet):
    return sum(len(field) == 8 for field in fields_of(server, fleet))


def count_stamps(server, fleet):
    return sum(len(field) != 8 and field.startswith(b"token") for field in fields_of(server, fleet))


def dump(server):
    return {key: server.client.dump(key) for key in server.client.scan_iter()}


@pytest.mark.parametrize(
    "change", [{"events": [CLEARED]}, {"events": [], "seq": 0}], ids=["clear", "restart"]
)
def test_dropped_blocks_stop_scoring_at_once_and_are_then_swept(redis_fleet, valkey, change):
    fleet = redis_fleet()
    fleet.send(stored(range(6000), LONG[:-1]))
    fleet.send(stored(range(100), LONG[:400]), pod="b")
    fleet.send(*change["events"], stored([1], LONG[:4]), seq=change.get("seq"))
    assert fleet.cached(LONG) == {"b": 400, "a": 4}
    fleet.until(lambda: count_stamps(valkey, fleet) == 2 * 16)
    assert count_blocks(valkey, fleet) == 100
    fleet.send(blocks(0, 1), pod="in the freed slot")
    assert fleet.cached(LONG) == {"b": 400, "a": 4}


def test_nothing_is_left_of_a_removed_pod(redis_fleet, valkey, set_timing):
    set_timing(tombstone=0.5)
    fleet = redis_fleet()
    fleet.send(stored(), tokenless(11))
    fleet.run(fleet.scorer.delete({"a": ()}))
    assert (fleet.cached(), fleet.statuses()) == ({}, [])
    names = KeyNames(fleet.prefix)
    fleet.until(lambda: not count_stamps(valkey, fleet) and b"o0@a" not in valkey.client.hkeys(names.table))
    assert (count_blocks(valkey, fleet), keys_of(valkey, fleet)) == (0, {names.table, *names.shards})
    assert fleet.index.table.entries == 0
    fleet.send(blocks(0, 1), seq=0)
    assert fleet.cached() == {"a": 4}


def test_the_stored_ledger_follows_live_blocks(redis_fleet, valkey):
    fleet = redis_fleet()
    for turn in range(300):
        hashes = range(1000 * turn, 1000 * turn + 500)
        fleet.send(stored(hashes, [turn] * 2000), removed(*hashes[1:]))
    held = valkey.client.hvals(KeyNames(fleet.prefix).ledger(("a", 0)))
    assert sum(map(len, held)) < 100_000
    assert count_blocks(valkey, fleet) == 300


@pytest.mark.parametrize("lost", ["shard", "table", "ledger", "everything"])
def test_an_evicted_key_is_noticed_and_repaired_with_no_further_event(redis_fleet, valkey, lost):
    fleet = redis_fleet()
    fleet.send(stored(range(6000), LONG[:-1]))
    assert fleet.cached(LONG) == {"a": 24_000}
    names, before = KeyNames(fleet.prefix), keys_of(valkey, fleet)
    keys = {"shard": [names.shards[7]], "table": [names.table], "ledger": [names.ledger(("a", 0))]}
    valkey.client.delete(*keys.get(lost, before))
    answers = []
    while not answers or keys_of(valkey, fleet) != before:
        with suppress(StoreError):
            answers.append(fleet.cached(LONG))
    assert all(answer == {"a": 24_000} for answer in answers)
    fleet.call(lambda: None)
    fleet.hand_over()
    fleet.send(removed(5999))
    fleet.until(lambda: fleet.index.find("a", 0))
    fleet.call(lambda: None)
    assert (fleet.cached(LONG), fleet.status().state) == ({"a": 23_996}, "live")


@pytest.mark.parametrize("damage", ["evicted", "garbled"])
def test_a_ledger_lost_while_no_writer_runs_is_admitted(redis_fleet, valkey, damage):
    fleet = redis_fleet()
    fleet.send(stored())
    key = KeyNames(fleet.prefix).ledger(("a", 0))
    fleet.hand_over(
        lambda: valkey.client.delete(key) if damage == "evicted" else valkey.client.hset(key, "0", "x")
    )
    fleet.until(lambda: fleet.index.find("a", 0))
    fleet.send(blocks(0, 1))
    assert (fleet.cached(), fleet.status().state) == ({"a": 4}, "partial")
    assert "lost the pod's ledger" in fleet.warnings()["approximate"]


def test_a_writer_that_died_between_the_shards_and_the_ledger_leaves_no_phantom(redis_fleet, valkey):
    fleet = redis_fleet(lease_seconds=3)
    fleet.send(blocks(0, 2))
    names = KeyNames(fleet.prefix)
    earlier = {key: valkey.client.dump(key) for key in (names.table, names.ledger(("a", 0)))}
    fleet.send(blocks(2, 4))
    fleet.hand_over(
        lambda: [valkey.client.restore(key, 0, data, replace=True) for key, data in earlier.items()]
    )
    fleet.until(lambda: fleet.backend.writer_figures.rewrites)
    fleet.send(seq=1)
    assert (fleet.cached(), fleet.status().state) == ({"a": 8}, "live")


def test_a_store_and_a_removal_of_one_block_by_two_writers_both_hold(redis_fleet):
    one = redis_fleet()
    other = redis_fleet(prefix=one.prefix)
    fleets = {"a": one, "b": other}

    def churn(pod):
        for _ in range(150):
            fleets[pod].send(stored(), pod=pod)
            assert fleets[pod].cached(pods=[pod]) == {pod: 16}
            fleets[pod].send(removed(*HASHES), pod=pod)
            assert fleets[pod].cached(pods=[pod]) == {pod: 0}

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(churn, fleets)) == [None, None]


def test_changes_that_pile_up_are_dropped_for_one_rewrite(redis_fleet, monkeypatch):
    monkeypatch.setattr(tables, "_JOURNAL_BYTES", 10_000)
    fleet = redis_fleet()
    fleet.send(blocks(0, 1))
    fleet.send(*[stored(), removed(*HASHES)] * 100, blocks(1, 2))
    assert (fleet.cached(), fleet.status().state, fleet.backend.writer_figures.rewrites) == (
        {"a": 8},
        "live",
        1,
    )


def test_a_prompt_of_1024_blocks_is_one_round_trip_whatever_the_block_sizes(redis_fleet, monkeypatch):
    fleet, prompt, trips = redis_fleet(), list(range(16 * 1024)), []
    fleet.send(stored(range(1024), prompt, size=16))
    fleet.send(stored(range(256), prompt[:6144], size=24), pod="b")
    query = Query(fleet._target("m", None), array("I", prompt))
    exchange = client._Connections.exchange

    def counted(self, requests):
        trips.extend(commands for commands in requests.values() if sum(map(len, commands)) > 5000)
        return exchange(self, requests)

    monkeypatch.setattr(client._Connections, "exchange", counted)
    assert [row.cached_tokens for row in fleet._rank(query).pods] == [16 * 1023, 6144]
    assert len(trips) == 1


def test_an_owner_that_was_away_while_the_store_was_emptied_keeps_its_whole_ledger(redis_fleet, valkey):
    owner = redis_fleet(lease_seconds=1)
    owner.send(stored())
    valkey.client.delete(*keys_of(valkey, owner))
    newcomer = redis_fleet(prefix=owner.prefix)
    newcomer.send(seq=1)
    assert newcomer.status().state == "partial"
    owner.send(removed(14))
    wait_for(lambda: owner.run(_answer(owner)) == [(12, "live")], "the owner's ledger to win")


async def _answer(fleet):
    with suppress(StoreError):
        ranking = await fleet.scorer.rank(Query(Target("m", "m", None), array("I", PROMPT)))
        return [(row.cached_tokens, row.state) for row in ranking.pods]


def test_a_standby_admits_messages_that_it_let_go_and_the_store_then_lost(redis_fleet, valkey):
    owner = redis_fleet()
    standby = redis_fleet(prefix=owner.prefix, lease_seconds=1)
    owner.send(stored())
    earlier = {key: valkey.client.dump(key) for key in keys_of(valkey, owner)}
    owner.send(CLEARED)
    standby.run(standby.replicator.tick())
    standby.send(stored())
    standby.send(CLEARED)
    lease = standby.backend.leases.by_name["a", 0]
    standby.until(lambda: not standby.index.find("a", 0) and not lease._backlog)
    for key, data in earlier.items():
        valkey.client.restore(key, 0, data, replace=True)
    valkey.client.hset(KeyNames(owner.prefix).table, "leases", "{}")  # The owner's lease runs out.
    standby.until(lambda: standby.index.find("a", 0))
    standby.call(lambda: None)
    assert standby.row().state == "partial"
    assert standby.row().exact is False


def test_a_standby_evens_the_load_only_once_the_message_that_it_missed_is_stored(redis_fleet):
    owner = redis_fleet()
    standby = redis_fleet(prefix=owner.prefix)

    def send(fleet, *numbers):
        for seq in numbers:
            fleet.send_payload(msgspec.msgpack.encode([float(seq), [stored()], 0]), seq=seq)

    send(owner, 0)
    standby.run(standby.replicator.tick())
    send(standby, 0, 1, 3)
    owner.send(stored(), pod="b")
    session = standby.backend.leases.session
    for _ in range(2):  # The first may have been read before the second pod came.
        standby.run(session.next_contents())
    assert session.contents.loads[owner.backend.leases.session.writer] == 2
    send(owner, 1, 2, 3)
    standby.until(lambda: standby.index.find("a", 0))
    standby.call(lambda: None)
    assert (standby.status().state, standby.status().gaps, standby.status().last_seq) == ("live", 0, 3)


def test_a_stream_is_in_doubt_from_its_writers_end_until_its_successor_has_restored_it(redis_fleet):
    fleet = redis_fleet()
    fleet.send(stored(range(100_000), [7] * 100_000, size=1), stored([-1], PROMPT[:1], size=1))
    fleet.hand_over()
    answers = []
    while not fleet.index.find("a", 0):
        answers.append(fleet.run(_answer(fleet)))
    before_the_end = answers[:-1] or answers[:1]  # A later last one may have been read after it.
    assert {tuple(answer) for answer in before_the_end} == {((1, "partial"),)}


def test_a_pod_that_was_lost_with_the_table_and_has_no_writer_is_still_named(redis_fleet, valkey):
    away = redis_fleet()
    fleet = redis_fleet(prefix=away.prefix)
    away.send(stored(), pod="away")
    fleet.send(stored())
    assert fleet.cached() == {"a": 16, "away": 16}
    valkey.client.delete(*keys_of(valkey, fleet))
    wait_for(lambda: fleet.run(_answer(fleet)), "scores to be answered again")
    assert fleet.cached() == {"a": 16}
    assert "(away)" in fleet.warnings()["no_writer"]


@pytest.mark.slow
def test_a_node_that_has_left_the_cluster_is_passed_over(redis_fleet):
    with Cluster(2) as cluster, Server("cluster-enabled yes", f"cluster-port {free_port()}") as gone:
        fleet = redis_fleet(url=f"{gone.url},127.0.0.1:{cluster.nodes[0].port}")
        fleet.send(stored())
        assert fleet.cached() == {"a": 16}
        fleet.close()


def test_a_writer_outlives_a_field_that_it_cannot_read(redis_fleet, valkey):
    fleet = redis_fleet()
    fleet.send(stored())
    valkey.client.hset(KeyNames(fleet.prefix).shards[3], "slots", "x")
    fleet.until(lambda: fleet.backend.leases.session.fault)
    valkey.client.delete(*keys_of(valkey, fleet))
    wait_for(lambda: fleet.run(_answer(fleet)) == [(16, "live")], "the writer to refill the store")


def test_damaged_metadata_stops_a_takeover_and_costs_no_ledger(redis_fleet, valkey):
    fleet = redis_fleet(lease_seconds=1)
    fleet.send(stored())
    table = KeyNames(fleet.prefix).table
    sound = valkey.client.hget(table, "c0@a")

    def damage():
        valkey.client.hset(table, "c0@a", "x")
        # With no slot to sweep, the takeover is the first to read the metadata.
        valkey.client.delete(*KeyNames(fleet.prefix).shards)

    fleet.hand_over(damage)
    fleet.until(lambda: fleet.backend.leases.session.fault or not valkey.client.hexists(table, "p0@a"))
    assert valkey.client.hexists(table, "p0@a")
    valkey.client.hset(table, "c0@a", sound)
    fleet.until(lambda: fleet.index.find("a", 0))
    fleet.send()
    assert fleet.cached() == {"a": 16}


def test_prefixes_keep_indexes_apart(redis_fleet):
    one, other = redis_fleet(), redis_fleet()
    one.send(stored())
    other.send(blocks(0, 1))
    assert (one.cached(), other.cached()) == ({"a": 16}, {"a": 4})


def test_a_full_server_costs_the_lease_until_there_is_room(redis_fleet):
    with Server() as server:
        fleet = redis_fleet(url=server.url, lease_seconds=1)
        fleet.send(blocks(0, 2))
        server.client.config_set("maxmemory", 1)
        fleet.level = False
        fleet.send(blocks(2, 4))
        while "no_writer" not in fleet.warnings():
            assert fleet.cached() == {"a": 8}
        with pytest.raises(StoreError, match="maxmemory"):
            fleet.run(fleet.backend.check())
        server.client.config_set("maxmemory", 0)
        while fleet.warnings() or fleet.cached() != {"a": 16}:
            assert fleet.status().gaps == 0
        fleet.close()


def test_data_written_in_format_1_opens_whole(redis_fleet, valkey):
    for key, fields in msgspec.msgpack.decode(FORMAT_1.read_bytes()).items():
        valkey.client.hset(key, mapping=fields)
    fleet = redis_fleet(prefix="format-1")
    fleet.until(lambda: len(fleet.index.streams()) == 3)
    fleet.call(lambda: None)
    assert_goes_on(fleet)
    assert fleet.backend.writer_figures.rewrites == 0


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (("HSET", "kvindex:{table}", "format", "2"), "format '2'"),
        (("HSET", KeyNames("kvindex").shards[3], "format", "2"), "format '2'"),
        (("HSET", "kvindex:{table}", "a", "b"), "not kvindex's"),
        (("SET", "kvindex:{table}", "b"), "not kvindex's"),
    ],
)
def test_data_of_an_unknown_format_is_refused_untouched(write, named):
    with Server() as server:
        server.ask(*write)
        before = dump(server)
        assert named in refusal(f"--store={server.url}")
        assert dump(server) == before


def test_a_wrong_login_or_url_is_one_line_without_the_password():
    with Server(
        "user default off", "user app on >right ~kvindex:* +@all", "user few on >hunter2 +ping"
    ) as server:
        at = f"127.0.0.1:{server.port}"
        assert "password is wrong" in refusal(f"--store=redis://app:hunter2@{at}")
        assert "password is wrong, or missing" in refusal(f"--store=redis://{at}")
        assert "refused a command" in refusal(f"--store=redis://few:hunter2@{at}")
        assert "DB index" in refusal(f"--store=redis://app:right@{at}/99")
        assert "must be memory" in refusal(f"--store=http://app:hunter2@{at}")
        assert "is no Sentinel" in refusal(
            f"--store=redis+sentinel://{at}/kv?sentinel_username=few&sentinel_password=hunter2"
        )
    assert "unrecognized" in refusal("--stor=redis://:hunter2@h?password=hunter2", "--apikey", "hunter2")
    assert "needs a shared --store" in refusal("--role=score")


def test_a_user_whose_scripts_may_not_write_is_refused():
    with Server("user app on >right ~* +@all -hset") as server:
        assert "refused a command" in refusal(f"--store=redis://app:right@127.0.0.1:{server.port}")


def test_a_database_that_the_server_lacks_is_blamed_on_the_url(valkey):
    assert "does not fit the --store URL" in refusal(f"--store={valkey.url}/99")


@pytest.mark.parametrize(
    "url",
    [
        *(
            "redis://",
            "redis://:hunter2@",
            "redis://:hunter2",
            "redis://h:0",
            "redis://h:70000",
            "redis://h/x",
        ),
        *(
            "redis://:hunter2/x@h",
            "redis://h?hunter2",
            "redis://h?ssl_ca_certs=/x",
            "rediss://h?ssl_keyfile=/no",
        ),
        *("redis+sentinel://:hunter2@h", "unix://h/p", "unix://", "Memory", "redis://a..b"),
    ],
)
def test_a_malformed_url_is_named_and_never_quoted(url):
    with pytest.raises(SettingError, match="--store") as error:
        parse_address(url)
    assert "hunter2" not in str(error.value)
