"""Stores that many pods read, on every kind of index."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.index import directory, local, shared
from kvindex.indexer.scoring import scorer
from kvindex.indexer.scoring.lookup import run_in_memory
from kvindex.indexer.scoring.types import Rule
from tests.support.local_fleet import LocalFleet
from tests.support.storage import NAME, TOPIC, deleted, kept, storage_payload
from tests.support.wire import CLEARED, HASHES, PROMPT, B, blocks, removed, stored, tokenless

OTHER = stored([90], [1, 2, 3, 4])


class Storage:
    """One publisher of a shared tier."""

    def __init__(self, fleet, topic=TOPIC, **address):
        self.fleet, self.seq = fleet, 0
        self.origin = read_topic(topic)._replace(**address or {"endpoint": "tcp://storage:1"})

    def send(self, *events):
        self.seq += 1
        self.fleet.call(self.fleet._receive, self.origin, self.seq, storage_payload(*events))


def two_pods(fleet):
    fleet.send(stored())
    fleet.send(OTHER, pod="b")
    return Storage(fleet)


def test_a_store_counts_for_every_pod_under_its_own_tier_and_weight(new_fleet):
    fleet = new_fleet(tier_weights={"SHARED_STORAGE": 0.25})
    two_pods(fleet).send(kept(*HASHES))
    a, b = fleet.rank().pods
    assert (a.pod, a.tiers, a.exact) == ("a", {"gpu": 16}, True)
    assert (b.pod, b.tiers, b.score, b.exact) == ("b", {"shared_storage": 16}, 0.25 * 16 / 17, False)
    assert fleet.rank(rule=Rule.TIER_BY_TIER).pods[1].tiers == {"disk": 16}
    assert fleet.cached(skips_shared=True) == {"a": 16}
    assert fleet.row(pod=NAME).state == "unknown"
    assert (fleet.status(NAME).state, fleet.status(NAME).blocks) == ("live", {"shared_storage": 4})
    assert fleet.explain()["b"] == (16, "partial_block")


def test_a_store_makes_no_model_and_each_model_has_its_own(fleet):
    Storage(fleet).send(kept(*HASHES))
    assert list(fleet.warnings()) == ["no_events"]
    Storage(fleet, "kv@SHARED_STORAGE@other", endpoint="tcp://storage:2").send(deleted(*HASHES))
    fleet.send(stored(), removed(*HASHES))
    assert fleet.row(model=None).tiers == {"shared_storage": 16}


def test_a_block_is_named_after_the_gpu_has_evicted_it(fleet):
    storage = two_pods(fleet)
    storage.send(kept(90))
    fleet.send(CLEARED)
    storage.send(kept(*HASHES))
    fleet.remove("a")
    assert fleet.cached() == {"b": 16}


def test_a_restarted_pod_names_blocks_too(fleet):
    fleet.send(OTHER)
    fleet.send(OTHER)
    Storage(fleet).send(kept(*HASHES))
    fleet.send(stored(), seq=0)
    fleet.send(removed(*HASHES[1:]))
    assert fleet.row().tiers == {"gpu": 4, "shared_storage": 12}


@pytest.mark.parametrize("fault", ["unplaced", "gap", "late", "away", "malformed"])
def test_a_doubt_of_the_store_touches_only_what_it_could_change(fleet, fault):
    storage = two_pods(fleet)
    storage.seq = 5 * (fault == "late")
    storage.send(kept(90))
    assert fleet.row(pod="b").exact == (fault != "late")
    storage.seq += fault == "gap"
    storage.send(kept(777 if fault == "unplaced" else 90))
    if fault == "malformed":
        storage.send(kept(None))
    if fault == "away":
        fleet.set_contact(NAME, "down")
    assert (fleet.row().exact, fleet.row(pod="b").exact, fleet.row(pod="b").state) == (True, False, "live")
    assert fleet.row(PROMPT[: B - 1], pod="b").exact
    assert fleet.row(PROMPT[:-1]).exact == (fault == "unplaced")  # A store would give the last block too.
    assert "in the shared tier 'shared_storage'" in fleet.warnings()["approximate"]


@pytest.mark.parametrize("kind", ["endpoint", "host"])
def test_several_publishers_share_a_topic_and_may_restart(fleet, kind):
    two_pods(fleet)
    addresses = ["tcp://x:1", "tcp://y:1"] if kind == "endpoint" else ["10.0.0.1"] * 2
    first, second = (Storage(fleet, **{kind: address}) for address in addresses)
    for publisher, block in zip([first, first, second, first], HASHES, strict=True):
        publisher.send(kept(block))
    first.seq = 0
    first.send(kept(HASHES[3]))
    second.send(deleted(HASHES[3]))
    assert (fleet.row(pod="b").cached_tokens, fleet.status(NAME).doubts) == (12, ())


def test_an_evictor_numbers_the_topics_of_all_models_as_one(fleet):
    evictors = [Storage(fleet), Storage(fleet, "kv@SHARED_STORAGE@n")]

    def doubts_after(*numbers):
        for number in numbers:
            evictors[number % 2].seq = number - 1
            evictors[number % 2].send(deleted(number))
        return [bool(status.doubts) for status in fleet.statuses()]

    assert doubts_after(1, 2, 3, 4) == [False, False]
    assert doubts_after(6) == [True, True]


def test_only_pods_that_could_read_a_block_get_it(fleet):
    two_pods(fleet).send(kept(*HASHES))
    assert fleet.cached(lora="x") == fleet.cached(salt="s") == {}
    tokens = list(range(65))
    fleet.send(stored([21, 22, 23, 24], tokens[:64], size=16), pod="small", model="n")
    fleet.send(stored([31], [7] * 16, size=16), pod="same", model="n")
    fleet.send(stored([41], [7] * 32, size=32), pod="large", model="n")
    Storage(fleet, "kv@OBJECT_STORE@n").send(kept(21, 22, 23, 24, medium="OBJECT_STORE"))
    assert fleet.cached(tokens, model="n") == {"small": 64, "same": 64}


def test_a_chunk_is_announced_by_its_last_block(fleet):
    storage = two_pods(fleet)
    storage.send(kept(HASHES[1], HASHES[3]))
    assert fleet.row(pod="b").cached_tokens == 16
    fleet.send(removed(HASHES[3]))
    assert fleet.row().cached_tokens == 12  # Less than a chunk is not loaded.


@pytest.mark.parametrize(("chunk", "expected"), [(None, (12, False)), (B, (16, False)), (2 * B, (12, True))])
def test_a_lone_block_does_not_settle_the_chunk(new_fleet, chunk, expected):
    fleet = new_fleet({"offload_chunk_tokens": chunk})
    two_pods(fleet).send(kept(HASHES[3]))
    fleet.send(removed(HASHES[3]))
    assert (fleet.row().cached_tokens, fleet.row().exact) == expected


def test_a_pod_that_has_shown_no_block_reads_the_store_too(fleet):
    two_pods(fleet).send(kept(*HASHES))
    fleet.send(CLEARED, pod="new")
    assert (fleet.row(pod="new").tiers, fleet.row(pod="new").exact) == ({"shared_storage": 16}, False)
    assert fleet.explain()["new"] == (16, "no_events")
    assert fleet.row([5] * 9, pod="new").exact
    fleet.remove("a")
    fleet.remove("b")
    assert not fleet.row(pod="new").exact


def test_a_block_that_came_before_its_parent_is_named_with_it(fleet):
    fleet.send(blocks(2, 4))
    fleet.send(OTHER, pod="b")
    Storage(fleet, "kv@shared_storage@m").send(deleted(*HASHES), kept(*HASHES, medium="shared_storage"))
    fleet.send(blocks(0, 2))
    assert fleet.cached() == {"a": 16, "b": 16}


def test_each_rank_reads_a_salted_or_adapted_prompt_under_its_own_name(fleet):
    fleet.send(stored(extra_keys=[["pepper"], None, None, None]))
    fleet.send(stored([21, 22], lora_name="x", extra_keys=[["x"], ["x"]]))
    for rank in (0, 1):
        fleet.send(OTHER, pod="b", rank=rank)
    Storage(fleet).send(kept(*HASHES, 21, 22))
    for asked, expected in [({"salt": "pepper"}, 16), ({"lora": "x"}, 8), ({}, 0)]:
        rows = fleet.rank(pods=["b"], **asked).pods
        assert [(row.cached_tokens, row.exact) for row in rows] == [(expected, not expected)] * 2


def test_a_given_chunk_size_shows_a_hole(new_fleet):
    fleet = new_fleet({"offload_chunk_tokens": 8})
    two_pods(fleet).send(kept(HASHES[3]))
    assert fleet.cached() == {"a": 16}


def test_a_nodes_store_counts_only_for_pods_that_go_by_its_name(fleet):
    fleet.send(stored(), pod="node:8000")
    fleet.send(OTHER, pod="n1:8000")
    fleet.send(OTHER, pod="b")
    Storage(fleet, "kv@node:n1@m").send(kept(*HASHES))
    assert fleet.cached() == {"node:8000": 16, "n1:8000": 16}
    assert not fleet.row(pod="b").exact
    fleet.send(OTHER, pod="n2:8000")
    Storage(fleet, "kv@node:n2@m").send(kept(90))
    assert fleet.row(pod="n2:8000").exact
    Storage(fleet, "kv@pool:east@m").send(kept(*HASHES[:2]))
    assert fleet.row(pod="b").tiers == {"pool:east": 8}


def test_a_store_takes_bounded_memory_and_leaves_room_for_the_gpu(monkeypatch):
    monkeypatch.setattr(shared, "MAX_UNPLACED", 20)
    monkeypatch.setattr(directory, "LEAST_GENERATION_BLOCKS", 8)
    fleet = LocalFleet(max_blocks=200)
    storage = two_pods(fleet)
    for i in range(1000, 1500):
        fleet.send(stored([i], [i] * B), removed(i))
        storage.send(kept(i, i + 1000))
        assert fleet.index.table.entries <= 5 + 20 + 200 // 4
    known = fleet.index.sharing["m"].directory
    assert len(known._young) + len(known._old) < 40
    storage.send(kept(*HASHES))
    assert (fleet.row().exact, fleet.row(pod="b").cached_tokens) == (True, 16)
    fleet.remove(NAME)
    assert (fleet.cached(), fleet.index.sharing, fleet.index.table.entries) == ({"a": 16}, {}, 5)


def test_a_new_writer_goes_on_with_the_store_and_its_publishers(redis_fleet):
    fleet = redis_fleet()
    fleet.send(blocks(0, 2))
    fleet.send(OTHER, pod="b")
    first, second = Storage(fleet), Storage(fleet, endpoint="tcp://storage:2")
    first.send(kept(HASHES[0]))
    second.send(kept(HASHES[2]))
    fleet.hand_over()
    fleet.until(lambda: len(fleet.index.streams()) == 3)
    first.send(kept(HASHES[1]))
    fleet.send(blocks(2, 3))
    assert (fleet.row(pod="b").cached_tokens, fleet.status(NAME).doubts) == (12, ())


def in_mooncake(number):
    return blocks(number, number + 1, medium="cpu", group_idx=0)


def mooncake_fleet(fleet):
    """`a` and `b` have each written half of the prompt, and `c` has shown no sign of the store."""
    fleet.send(stored(), in_mooncake(0), in_mooncake(1))
    fleet.send(stored(), in_mooncake(2), in_mooncake(3), removed(*HASHES), pod="b")
    fleet.send(OTHER, pod="c")


def test_a_mooncake_pod_reads_what_the_others_have_written(fleet):
    mooncake_fleet(fleet)
    rows = [fleet.row(pod=pod) for pod in "abc"]
    assert [(row.tiers, row.exact) for row in rows] == [
        ({"gpu": 16}, True),
        ({"cpu": 16}, False),
        ({}, False),
    ]
    assert fleet.cached(rule=Rule.ANY_TIER) == {"a": 16, "b": 16}
    assert fleet.cached(rule=Rule.ANY_TIER, skips_shared=True) == {"a": 16}
    assert fleet.explain([*PROMPT[:-2], 0, 0])["b"][0] == 12
    assert all(fleet.row([5] * 9, pod=pod).exact for pod in "abc")


def test_a_mooncake_pods_lost_history_is_a_doubt_of_the_others_misses(fleet):
    mooncake_fleet(fleet)
    fleet.send(OTHER, pod="b", seq=5)
    assert [fleet.row().exact, *(fleet.row([5] * 9, pod=pod).exact for pod in "ac")] == [True, False, True]


def test_a_mooncake_pod_that_restarts_leaves_its_blocks_in_the_store(fleet):
    mooncake_fleet(fleet)
    fleet.send(CLEARED, pod="new")
    assert (fleet.row(pod="new").exact, fleet.row([5] * 9, pod="new").exact) == (False, True)
    fleet.send(OTHER, pod="b", seq=0)
    assert (fleet.row().exact, fleet.row([5] * 9).exact) == (True, False)


def test_a_mooncake_pod_that_has_gone_leaves_its_blocks_in_the_store(fleet):
    mooncake_fleet(fleet)
    fleet.remove("b")
    fleet.send()
    assert (fleet.row().exact, fleet.row([5] * 9).exact) == (True, False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(({"medium": medium}, (16, False)) for medium in ("EXTERNAL", "OBJ", "SHARED_STORAGE")),
        *(({"medium": medium}, (0, False)) for medium in ("STORAGE", "FS")),
        ({"medium": "CPU", "locality": "REMOTE"}, (0, False)),
        *(({"medium": medium}, (0, True)) for medium in ("CPU", "DISK")),
    ],
    ids=str,
)
def test_what_one_pod_writes_to_a_tier_that_others_may_read(fleet, fields, expected):
    fleet.send(stored(), *(tokenless(block, **fields) for block in HASHES))
    fleet.send(OTHER, tokenless(90, **fields), pod="b")
    row = fleet.row(pod="b")
    assert (row.cached_tokens, row.exact) == expected
    assert (fleet.row().exact, fleet.row([5] * 9, pod="b").exact) == (True, True)


def as_a_pod(fleet, monkeypatch):
    """Have the topic's stream made as the first release made it: a pod, with an unreadable event."""
    fleet.send(stored())
    with monkeypatch.context() as patch:
        patch.setattr(local, "shared_tier_of", lambda name: None)
        fleet.send(["BlockStored"], pod="SHARED_STORAGE", seq=1)


def test_a_snapshot_in_which_a_store_had_become_a_pod_opens(monkeypatch):
    old, fleet = LocalFleet(), LocalFleet()
    as_a_pod(old, monkeypatch)
    assert "SHARED_STORAGE" in old.index.by_model["m"].by_pod
    reader = SnapshotReader(fleet.index)
    reader.feed(b"".join(write_snapshot(old.index, [])))
    for stream in reader.finish()[0]:
        fleet.index.adopt(stream)
    assert (list(fleet.index.by_model["m"].by_pod), fleet.cached()) == (["a"], {"a": 16})


def test_a_shared_store_in_which_a_store_had_become_a_pod_opens(redis_fleet, monkeypatch):
    fleet = redis_fleet()
    as_a_pod(fleet, monkeypatch)
    assert list(fleet.explain()) == ["a"]
    fleet.hand_over()
    fleet.until(lambda: len(fleet.index.streams()) == 2)
    fleet.send(OTHER, pod="b")
    Storage(fleet).send(kept(*HASHES))
    assert fleet.cached() == {"a": 16, "b": 16}
    assert "shared tier" not in str(fleet.warnings(pods=["a"]))


@pytest.mark.parametrize("seed", range(4))
def test_scores_agree_with_a_plain_model(new_fleet, seed):
    """The model has sets of prefixes. A stored block counts once any pod has announced it."""
    rng, fleet = random.Random(seed), new_fleet({"offload_chunk_tokens": B})
    numbers, announced, in_store = {}, set(), set()
    on_gpu = {pod: set() for pod in "abc"}
    publishers = [Storage(fleet, endpoint=f"tcp://storage:{i}") for i in range(3)]
    for pod in on_gpu:
        fleet.send(OTHER, pod=pod)
    publishers[0].send(kept(90))
    seen = Counter()
    for _ in range(120):
        words = [rng.randrange(2) for _ in range(rng.randint(1, 4))]
        tokens = [word for word in words for _ in range(B)]
        chain = [numbers.setdefault(tuple(words[: i + 1]), 100 + len(numbers)) for i in range(len(words))]
        pod, step = rng.choice("abc"), rng.randrange(5)
        if step == 0:
            for i, block in enumerate(chain):
                if block not in on_gpu[pod]:
                    fleet.send(
                        stored([block], tokens[i * B : i * B + B], chain[i - 1] if i else None), pod=pod
                    )
            on_gpu[pod].update(chain)
            announced.update(chain)
        elif step == 1:
            fleet.send(removed(*on_gpu[pod]) if rng.random() < 0.7 else CLEARED, pod=pod)
            on_gpu[pod].clear()
        elif step < 4:
            rng.choice(publishers).send(kept(*chain))
            in_store.update(chain)
        else:
            rng.choice(publishers).send(deleted(chain[-1]))
            in_store.discard(chain[-1])
        for row in fleet.rank([*tokens, 9], pods=list(on_gpu)).pods:
            own = end = next((i for i, block in enumerate(chain) if block not in on_gpu[row.pod]), len(chain))
            while end < len(chain) and chain[end] in in_store & announced:
                end += 1
            is_exact = own == len(chain) or (end == own and in_store <= announced)
            assert (row.cached_tokens, row.tiers.get("gpu", 0), row.exact) == (end * B, own * B, is_exact)
            seen[end > own] += 1
    assert min(seen[True], seen[False]) > 20


def test_a_tiers_doubt_does_not_hide_an_unknown_adapter(fleet):
    two_pods(fleet).send(kept(777))
    assert list(fleet.warnings(lora="x")) == ["approximate", "unknown_adapter"]


def test_a_takeover_of_mooncakes_pods_costs_no_exactness(redis_fleet):
    fleet = redis_fleet()
    mooncake_fleet(fleet)
    fleet.hand_over()
    fleet.until(lambda: len(fleet.index.streams()) == 3)
    for pod in "ab":
        fleet.send(pod=pod)
    assert (fleet.row(pod="b").cached_tokens, fleet.row([5] * 9).exact) == (16, True)


def mixed_fleets(seed):
    """Yield a fleet after each event. Its pods differ in their blocks, stores, block sizes and histories."""
    rng, fleet = random.Random(seed), LocalFleet()
    storage = Storage(fleet)
    for _ in range(60):
        pod, end = rng.choice("abcdefghijkl"), rng.randint(1, 4)
        match rng.randrange(9):
            case 0 if seed % 3:
                storage.send(rng.choice([kept(*HASHES[:end]), deleted(HASHES[end - 1]), kept(777)]))
            case 1 | 2 if seed % 3 != 1 and pod != "l":
                fleet.send(blocks(0, end), in_mooncake(end - 1), pod=pod)
            case 3:
                fleet.send(removed(*HASHES[end - 1 :]), pod=pod)
            case 4:
                fleet.send(pod=pod, seq=rng.choice([None, None, 0, 500]))
            case _:
                fleet.send(stored([50], PROMPT[:8], size=8) if pod == "l" else blocks(0, end), pod=pod)
        yield fleet


@pytest.mark.parametrize("seed", range(12))
def test_pods_that_are_alike_gain_from_a_store_what_each_would_alone(seed, monkeypatch):
    rows = set()
    for fleet in mixed_fleets(seed):
        for fields in ({}, {"pods": list("lkjabc")}):
            together, brief = fleet.rank(**fields), fleet.rank(**fields, skips_rows=True)
            with monkeypatch.context() as one_by_one:
                one_by_one.setattr(scorer, "has_node_tier", lambda _: True)
                assert together == fleet.rank(**fields)
            assert brief.warnings == together.warnings
            rows.update((row.exact, set(row.tiers) <= {"gpu"}) for row in together.pods)
    assert len(rows) >= 3


def test_a_pod_that_leaves_during_a_lookup_does_not_stand_for_its_like(monkeypatch):
    fleet = LocalFleet()
    for pod in "ab":
        fleet.send(OTHER, pod=pod)
    fleet.send(stored(), pod="c")
    Storage(fleet).send(kept(*HASHES))
    table, leaving = fleet.index.table, [fleet.index.find("a", 0)]

    def runs(keys):
        if leaving:
            fleet.index.by_model["m"].remove(leaving.pop())
        return table.runs(keys)

    monkeypatch.setattr(
        scorer, "run_in_memory", lambda steps, _: run_in_memory(steps, SimpleNamespace(runs=runs))
    )
    assert fleet.cached() == {"b": 16, "c": 16}
