"""Seeded random streams: the cores against each other, and both against answers worked out by brute force."""

import random
from collections import Counter

import msgspec
import pytest

from kvindex.app.tools.engine import SimulatedEngine
from kvindex.indexer.backends.redis import backend, mirror
from kvindex.indexer.index import healing
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.ledger.records import IMPLIED
from kvindex.indexer.scoring import lookup
from tests.support.local_fleet import LocalFleet
from tests.support.wire import CLEARED, as_array, as_sglang, removed, stored, tokenless


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(lookup, "FIRST_WINDOW_STEPS", 2)
    monkeypatch.setattr(lookup, "WINDOW_GROWTH", 2)
    monkeypatch.setattr(backend, "WINDOWS", lookup.Windows(first_blocks=2, most_steps=7))


@pytest.mark.parametrize("seed", range(5))
def test_simulated_engines_are_predicted_exactly(fleet, seed):
    rng = random.Random(seed)

    def new_engine():
        return SimulatedEngine(120, rng.choice([2, 3, 16, 32]), seed=rng.randbytes(4))

    engines = {f"pod-{i}": new_engine() for i in range(5)}
    prompts, hits = [[]], 0
    for pod in engines:
        fleet.send(pod=pod)
    for _ in range(300):
        pod, start = rng.choice(list(engines)), rng.choice(prompts[-20:])
        prompt = start[: rng.randrange(150)] + rng.choices(range(3), k=rng.randrange(1, 70))
        prompts.append(prompt)
        expected = {name: engine.cached_tokens(prompt) for name, engine in engines.items()}
        assert fleet.cached(prompt, pods=list(engines)) == expected
        hits += any(expected.values())
        if rng.random() < 0.02:
            engines[pod] = new_engine()
            fleet.send(pod=pod, seq=0)
        events = engines[pod].reset() if rng.random() < 0.02 else engines[pod].serve(prompt, [1] * 9).events
        again = fleet.send(*(map(as_array, events) if rng.random() < 0.5 else events), pod=pod)
        if rng.random() < 0.1:
            again()
    assert hits > 100

    for pod, engine in engines.items():
        fleet.send(*engine.reset(), pod=pod)
    fleet.sweep()
    assert (fleet.index.table.entries, len(fleet.index.table._table)) == (0, 0)


def _announce(fleet, rng, prompt, size, keep, **fields):
    """Store every block of the prompt, then remove some. Returns the ends of those that stay."""
    ends = range(size, len(prompt) + 1, size)
    kept = {end for end in ends if rng.random() < keep}
    fleet.send(stored(ends, prompt[: ends[-1]], size=size, **fields))
    fleet.send(removed(*set(ends) - kept, group_idx=fields.get("group_idx")))
    return kept


@pytest.mark.parametrize("seed", range(60))
def test_the_hybrid_hit_is_the_longest_that_suits_every_group(fleet, seed):
    rng, prompt = random.Random(seed), list(range(400))
    groups = []
    for number in range(rng.randrange(1, 4)):
        kind = rng.choice(["full_attention", "sliding_window", "mamba"])
        size, window = rng.choice([16, 32, 48]), rng.randrange(2, 80)
        fields = {"group_idx": number, "kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window}
        kept = _announce(fleet, rng, prompt, size, 0.95 if kind == "full_attention" else 0.7, **fields)
        needed = {"full_attention": 400, "mamba": 1, "sliding_window": -(-(window - 1) // size)}[kind]
        groups.append((size, needed, kept))

    def suits(length):
        return all(
            length % size == 0 and set(range(length, 0, -size)[:needed]) <= kept
            for size, needed, kept in groups
        )

    for n in range(1, 401, 7):
        assert fleet.row(prompt[:n]).cached_tokens == max(filter(suits, range(n)))


@pytest.mark.parametrize("seed", range(40))
def test_offloaded_chunks_extend_the_gpu_hit(new_fleet, seed):
    rng, prompt = random.Random(seed), list(range(200))
    chunk = rng.choice([4, 8, 20])
    fleet = new_fleet({"offload_chunk_tokens": chunk})
    chunks = {end for end in range(chunk, 201, chunk) if rng.random() < 0.9}
    fleet.send(*map(tokenless, chunks))
    kept = _announce(fleet, rng, prompt, 4, 0.9)
    for n in range(1, 201, 3):
        on_gpu = 0
        while on_gpu + 4 in kept and on_gpu + 4 < n:
            on_gpu += 4
        end = on_gpu // chunk * chunk
        while end + chunk in chunks and end + chunk <= n:
            end += chunk
        row = fleet.row(prompt[:n])
        assert row.cached_tokens == sum(row.tiers.values()) == (end if end - on_gpu >= chunk else on_gpu)


def _any_event(rng):
    """Valid or not, and in no sensible order."""
    hashes = rng.choices(range(40), k=rng.randrange(5))
    place = {
        "medium": rng.choice(["GPU"] * 6 + ["CPU", "CPU_PINNED", "DISK"]),
        "group_idx": rng.choice([0, 0, 0, 1]),
    }
    if rng.random() < 0.35:
        return CLEARED if rng.random() < 0.05 else removed(*hashes, **place)
    size = rng.choice([2, 2, 2, 2, 4, 1])
    count = rng.choice([len(hashes) * size] * 8 + [0, 3, 8])
    extras = [None] * 20 + [["salt"], [["cat", 1]], [["cat", -1]], [b"embedding"], [3]]
    event = stored(
        hashes, rng.choices(range(2), k=count), rng.choice([None, rng.randrange(40)]), size, **place
    )
    event["extra_keys"] = rng.choices(extras, k=len(hashes))
    event["kv_cache_spec_kind"] = "mamba" if place["group_idx"] else "full_attention"
    if rng.random() < 0.03:
        event["lookahead_token_ids"] = [[0]] * len(hashes)
    return rng.choice([dict, as_array, as_sglang])(event)


def _run_chaos(seed, fleet, disturb=None):
    rng, seen = random.Random(seed), []
    for step in range(400):
        if disturb and step % 40 == 39:
            disturb(fleet)
        pod = rng.choice("abc")
        payload = bytearray(
            msgspec.msgpack.encode([step, [_any_event(rng) for _ in range(rng.randrange(4))], 0])
        )
        if rng.random() < 0.15:
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        fleet.send_payload(bytes(payload), pod=pod, seq=rng.randrange(50) if rng.random() < 0.02 else None)
        ranking = fleet.rank(rng.choices(range(2), k=9), salt=rng.choice([None, None, "salt"]))
        assert all(
            0 <= row.score <= 1 and sum(row.tiers.values()) == row.cached_tokens <= 9 for row in ranking.pods
        )
        seen.append((ranking, [msgspec.structs.replace(status, writer=None) for status in fleet.statuses()]))
    fleet.sweep()
    held = sum(sum(status.blocks.values()) + status.orphans for status in fleet.statuses())
    borrowed = [stream.ledger.tables.holders.get(IMPLIED) for stream in fleet.index.streams()]
    assert fleet.index.table.entries == held + sum(len(holder.blocks) for holder in borrowed if holder)
    return seen


@pytest.mark.parametrize("seed", range(15))
def test_the_cores_agree_on_senseless_and_damaged_streams(use_core, seed):
    use_core("python")
    expected = _run_chaos(seed, LocalFleet())
    use_core("compiled")
    assert _run_chaos(seed, LocalFleet()) == expected
    assert Counter(bool(ranking.pods) for ranking, _ in expected)[True] > 5


@pytest.mark.parametrize("seed", range(5))
def test_the_stores_agree_on_senseless_and_damaged_streams(redis_fleet, seed):
    assert _run_chaos(seed, redis_fleet()) == _run_chaos(seed, LocalFleet())


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_successor_goes_on_as_if_it_had_heard_everything(redis_fleet, seed, checkpoints, monkeypatch):
    # A successor asks the other pods anew, and so may heal more than its predecessor had.
    monkeypatch.setattr(healing, "MAX_LENDERS_ASKED", 0)
    monkeypatch.setattr(healing, "MAX_WANTED", 0)
    if checkpoints:
        monkeypatch.setattr(mirror, "_SMALL_BYTES", 0)

    def hand_over(fleet):
        names = [(stream.pod, stream.rank) for stream in fleet.index.streams()]
        fleet.hand_over()
        fleet.until(lambda: all(fleet.index.find(*name) for name in names))
        fleet.call(lambda: None)

    def doubt_alike(fleet):
        for stream in fleet.index.streams():
            stream.suspect(Doubt(DoubtKind.UNHEARD))

    fleet = redis_fleet()
    assert _run_chaos(seed, fleet, hand_over) == _run_chaos(seed, LocalFleet(), doubt_alike)
    assert fleet.backend.writer_figures.rewrites == 0


@pytest.mark.parametrize("seed", range(5))
def test_nothing_one_pod_sends_changes_anothers_blocks(fleet, seed):
    rng, prompt = random.Random(seed), [0, 1, 1, 0, 0, 0, 1, 1, 0]
    fleet.send(stored(range(4), prompt[:8], size=2), pod="quiet")
    before = fleet.row(prompt, pod="quiet"), fleet.status("quiet")
    for _ in range(300):
        fleet.send(stored(range(4), prompt[:8], size=2), _any_event(rng), _any_event(rng), pod="noisy")
        assert (fleet.row(prompt, pod="quiet"), fleet.status("quiet")) == before
