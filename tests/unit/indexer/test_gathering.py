"""A batch's events applied together, against the same events one at a time and by the long way."""

import random

import msgspec
import pytest

from kvindex.indexer import core
from kvindex.indexer.core import compiled, plain
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.settings import IndexSettings
from tests.support.wire import CLEARED, B, removed, stored, tokenless

PODS = {
    "dense": [{}],
    "hybrid": [
        {"group_idx": 0, "kv_cache_spec_kind": "full_attention"},
        {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8},
    ],
    "offloading": [{"group_idx": 0, "kv_cache_spec_kind": "full_attention"}],
}


def batches(rng, pod):
    """Stores and removals at random places of three prompts, of which one has an adapter."""
    for _ in range(25):
        events = []
        for _ in range(rng.randrange(1, 12)):
            prompt, fields = rng.randrange(3), rng.choice(PODS[pod])
            start = rng.randrange(4)
            stop = start + rng.choice([1] * 20 + [2, 3, 70])
            hashes = [1000 * prompt + i + 1 for i in range(start, stop)]
            slip = rng.random() < 0.2  # Then one hash has two keys, and the order decides which stays.
            tokens = [1000 * prompt + i + slip for i in range(B * start, B * stop)]
            store = stored(hashes, tokens, hashes[0] - 1 if start else None, **fields)
            group = {"group_idx": fields.get("group_idx")}
            choices = [store | {"lora_name": "sql" if prompt == 2 else None}, removed(*hashes, **group)] * 20
            if pod == "offloading":
                choices += [tokenless(*hashes, **group), removed(*hashes, medium="CPU", **group)] * 5
            events += [rng.choice([*choices, CLEARED])] * rng.choice([1, 1, 1, 2])
        yield events


def states(seed, pod, max_blocks):
    index = LocalIndex(IndexSettings(max_blocks=max_blocks))
    for seq, events in enumerate(batches(random.Random(seed), pod)):
        index.receive(Origin("a", "m"), seq, msgspec.msgpack.encode([float(seq), events, 0]))
        (stream,) = index.streams()
        held = {}
        for place, holder in stream.ledger.tables.holders.items():
            hashes, keys, repeated, counts = holder.blocks.dump()
            assert all(slots >> holder.slot & 1 for _, slots in index.table.runs(_named(keys)))
            held[place] = dict(zip(hashes, keys, strict=True)), dict(zip(repeated, counts, strict=True))
        yield (
            repr(stream.ledger.spec),
            stream.status(),
            held,
            list(stream.adapters),
            index.table.entries,
            len(index.table._table),
        )


def _named(keys):
    return type(keys)("Q", filter(None, keys))


def one_removal(events, start, _usual, *rest):
    stop, *gathered = plain.gather_events(events[start : start + 1], 0, {}, *rest)
    return start + stop, *gathered


@pytest.mark.parametrize("max_blocks", [12, 10**6])
@pytest.mark.parametrize("pod", PODS)
def test_gathered_events_leave_what_single_ones_do(use_core, monkeypatch, pod, max_blocks):
    sizes = []

    def by_both_cores(events, start, *rest):
        gathered = compiled.gather_events(events, start, *rest)
        assert gathered == plain.gather_events(events, start, *rest)
        sizes.append(len(gathered[3]))
        return gathered

    for seed in range(30):
        use_core("compiled")
        monkeypatch.setattr(core, "gather_events", by_both_cores)
        together = list(states(seed, pod, max_blocks))
        monkeypatch.setattr(core, "read_batch", plain.read_batch)
        monkeypatch.setattr(core, "gather_events", one_removal)
        assert together == list(states(seed, pod, max_blocks)), seed
    assert max(sizes) > 1
