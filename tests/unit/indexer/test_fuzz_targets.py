"""What fuzzing brought to light, and a short run of each fuzz target that needs no fuzzer."""

import random
from array import array

import msgspec
import pytest
from msgspec import Raw
from msgspec.msgpack import decode, encode

from kvindex.errors import SavedStateError
from kvindex.indexer.index.doubts import read_doubt
from kvindex.indexer.index.ledger import records
from kvindex.indexer.index.saving import encode_stored
from kvindex.indexer.index.stream import Head, History
from tests.support import fuzz
from tests.support.local_fleet import LocalFleet
from tests.support.wire import blocks, stored, tokenless

GPU, CPU = ("GPU", 0), ("CPU", 0)
WORD = array("Q", [77]).tobytes()
ODD_VALUES = [
    b"\x81\x80\0",
    b"\x81\x91\x80\0",
    b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8,
    b"\x91" * 5000 + b"\0",
]


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_short_run(name):
    rng = random.Random(0)

    def mutate_bytes(data):
        at = rng.randrange(len(data) + 1)
        return data[:at] + rng.randbytes(rng.randrange(2)) + data[at + rng.randrange(2) :]

    target, make_seeds = fuzz.TARGETS[name]
    seeds = make_seeds()
    for seed in seeds:
        target(seed)
        for _ in range(20):
            target(fuzz.mutate(seed, seeds, rng, mutate_bytes))


@pytest.mark.parametrize("value", ODD_VALUES, ids=range(len(ODD_VALUES)))
def test_any_value_in_extra_keys_costs_only_its_event(value):
    local = LocalFleet()
    local.send(blocks(0, 1, extra_keys=[[Raw(value)]]), blocks(0, 2))
    assert local.status().rejected == 1


def test_the_layout_of_a_huge_window_can_be_stored():
    local = LocalFleet()
    local.send(stored(kv_cache_spec_kind="sliding_window", kv_cache_spec_sliding_window=2**64 - 1))
    assert encode_stored(local.index.find("a", 0).layout)
    assert local.cached() == {"a": 16}


def test_the_layout_of_many_block_sizes_can_be_stored():
    local = LocalFleet()
    local.send(*(stored([size], [1] * size, size=size, group_idx=size) for size in range(1, 60)))
    assert encode_stored(local.index.find("a", 0).layout)
    assert local.cached([1] * 100) == {}


def _frames():
    local = LocalFleet()
    local.send(stored(), tokenless(12), seq=1)
    return fuzz.frames_of(local.index)


def _assert_refused(frames):
    local = LocalFleet()
    with pytest.raises(SavedStateError):
        fuzz.load(local.index, fuzz.framed(frames))
    local.sweep()
    assert (local.statuses(), local.index.table.entries) == ([], 0)


def _shape(scheme=(4, 0), groups=None, chunks=None):
    return [scheme, False, False, groups or {0: [None, None, 4]}, chunks or {CPU: 0}]


def _with_head(**changes):
    sources, head, *rest = _frames()
    changed = msgspec.structs.replace(decode(head[1:], type=Head, dec_hook=read_doubt), **changes)
    return [sources, b"S" + encode(changed, enc_hook=str), *rest]


def test_a_head_of_what_events_can_bring_is_loaded():
    shape = _shape((16, 64), {0: ["k" * 64, 2**64 - 1, 2**20]}, {CPU: 2**31})
    places = [GPU, CPU, records.IMPLIED, (("ΐ" * 64).upper(), 65_535)]
    frames = _with_head(spec=shape, places=places, rank=65_535, seq=2**64 - 1, host="", pod="p" * 512)
    assert len(fuzz.load(LocalFleet().index, fuzz.framed(frames))) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"pod": ""},
        {"pod": "a\x1b[2J"},
        {"model": "m" * 513},
        {"endpoint": "tcp://a\n"},
        {"host": "\n"},
        {"rank": -1},
        {"rank": 65_536},
        {"history": History(messages=-1)},
        {"history": History(messages=2**64 - 1)},
        {"history": History(messages=1, gaps=2**64 - 1)},
        {"history": History(messages=1, unreadable_seq=-2)},
        {"history": History(messages=1, rejected={"event": 2**64 - 1})},
        {"history": History(messages=1, rejected={"\n": 1})},
        {"history": History(messages=1, lost="\x1b[2J")},
        {"spec": _shape(scheme=(3, 0))},
        {"spec": _shape(scheme=(4, 65))},
        {"spec": _shape(groups={0: [None, None, 0]})},
        {"spec": _shape(groups={0: []})},
        {"spec": _shape(groups={0: [None, None, -4]})},
        {"spec": _shape(groups={0: [None, None, 2**60]})},
        {"spec": _shape(groups={0: ["sliding_window", -9, 4]})},
        {"spec": _shape(scheme=None, groups={1: [None, None, 4]})},
        {"spec": _shape(scheme=None, chunks={("DISK", 0): 4})},
        {"spec": _shape(chunks={GPU: 4})},
        {"spec": _shape(chunks={CPU: -4})},
        {"spec": _shape(chunks={CPU: 2**64 - 1})},
        {"places": [GPU, CPU, ("CPU", -1)]},
        {"places": [GPU, CPU, ("X" * 1000, 0)]},
    ],
)
def test_a_head_that_no_events_could_bring_is_refused(changes):
    _assert_refused(_with_head(**changes))


@pytest.mark.parametrize("twin", ["compiled", "python"])
@pytest.mark.parametrize(
    "record",
    [
        records.Waits(-1, 4, WORD, bytes(16), []),
        records.Added(GPU, WORD + bytes(8), WORD),
        records.Adapters([str(number) for number in range(4097)]),
        records.Adapters(["x" * 1025]),
    ],
)
def test_a_record_that_no_events_could_bring_is_refused(record, twin, use_core):
    use_core(twin)
    *frames, end = _frames()
    _assert_refused([*frames, b"P" + encode([record]), end])


def test_a_snapshot_that_has_a_stream_twice_is_refused():
    sources, *stream, end = _frames()
    _assert_refused([sources, *stream, *stream, end])


def test_a_malformed_list_of_engines_is_refused():
    _assert_refused([b"C" + encode(True), *_frames()[1:]])
