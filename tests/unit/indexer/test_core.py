"""Each compiled primitive against its plain twin."""

import json
import math
import random
from array import array
from functools import partial
from itertools import groupby

import msgspec
import pytest
import zmq
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvindex.indexer.core import compiled, plain
from kvindex.indexer.events import decode
from kvindex.indexer.events.decode import decode_batch, decode_in_full
from kvindex.indexer.events.types import Batch, Removed, Stored
from kvindex.indexer.index.layout import KeyStyle
from kvindex.indexer.index.pods import KeyGroup
from kvindex.indexer.keys import Scheme, media_mark, step_keys
from kvindex.indexer.scoring.types import PodScore
from tests.support.wire import as_array, removed, stored, with_removals_joined

IDS = st.lists(
    st.one_of(st.integers(0, 300), st.integers(0, 200_000), st.integers(0, 2**32 - 1)), max_size=80
)
ANY_MSGPACK = st.recursive(
    st.none()
    | st.floats()
    | st.integers(-(2**63), 2**64 - 1)
    | st.binary(max_size=300)
    | st.text(max_size=40)
    | st.builds(msgspec.msgpack.Ext, st.integers(0, 9), st.binary(max_size=17)),
    lambda inner: st.lists(inner, max_size=18) | st.dictionaries(st.text(max_size=3), inner, max_size=18),
    max_leaves=25,
)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, OverflowError) as error:
        return type(error), str(error)


def assert_same(name, *arguments):
    assert outcome(getattr(compiled, name), *arguments) == outcome(getattr(plain, name), *arguments)


@given(IDS, st.sampled_from([{"separators": (",", ":")}, {}, {"indent": "\t"}]))
def test_json_ids_round_trip(ids, style):
    text = json.dumps(ids, **style).encode()
    for core in (compiled, plain):
        assert core.parse_json_ids(b"x" + text + b",[1]", 1, 80) == (array("I", ids), 1 + len(text))


@pytest.mark.parametrize("separator", [",", ", "])
def test_long_arrays_of_ids_with_one_oddity(separator):
    """Those are read eight at a time, which must notice each oddity wherever it lies."""
    rng = random.Random(separator)
    oddities = "", " ", "00", "01", "-1", "1.0", "1 2", " 7", "7 ", "\n7", "/", ":", "\xb1", "0", "4294967296"
    for _ in range(600):
        digits = rng.choice([1, 2, 6, 7, 8, 9])
        pieces = [str(rng.randrange(10 ** rng.randint(1, digits))) for _ in range(rng.randint(9, 1200))]
        pieces[rng.randrange(len(pieces))] = rng.choice(oddities)
        text = f"[{separator.join(pieces)}]"
        assert_same("parse_json_ids", text.encode("latin-1"), 0, 2000)
        if (place := text.find(" ", rng.randrange(len(text)))) > 0:
            unspaced = text[:place] + rng.choice(["", "1", "0"]) + text[place + 1 :]
            assert_same("parse_json_ids", unspaced.encode("latin-1"), 0, 2000)


@pytest.mark.parametrize("num_ids", [4, 5, 40, 1023, 1030, 2**19 + 9])
def test_the_densest_ids_and_bare_commas_after_them(num_ids):
    """The vector loop writes an id for each comma before it checks them."""
    for num_commas in (0, 64, 2100, 5000):
        text = b"[%b7%b]" % (b"7," * (num_ids - 1), b"," * num_commas)
        for limit in (num_ids - 1, num_ids, len(text) - 2, len(text) - 1, 2**22):
            assert_same("parse_json_ids", text, 0, limit)


@settings(max_examples=1500)
@given(
    st.lists(
        st.sampled_from([*'0123456789,,,, \n-.e[]"/:\x00\xff', "4294967295", "4294967296", "1234567"]),
        max_size=24,
    ),
    st.integers(-1, 1),
    st.integers(1, 8),
)
def test_almost_json_ids(pieces, start, limit):
    assert_same("parse_json_ids", ("[" + "".join(pieces) + "]").encode("latin-1"), start, limit)


@settings(max_examples=500)
@given(st.text('[]{}"\\a,', max_size=30))
def test_measure_json(text):
    assert_same("measure_json", text.encode())


def test_measure_json_ignores_strings():
    assert compiled.measure_json(rb'{"a": "[[\"[[", "b": [[1], {"c": "\\"}]}') == (3, 9)


@given(IDS)
def test_msgpack_ids_round_trip(ids):
    assert compiled.parse_msgpack_ids(msgspec.msgpack.encode(ids)) == (array("I", ids), False)
    if pairs := [ids[i : i + 2] for i in range(len(ids) - 1)]:
        assert compiled.parse_msgpack_ids(msgspec.msgpack.encode(pairs)) == (array("I", ids), True)


@settings(max_examples=1000)
@given(
    st.one_of(
        ANY_MSGPACK.map(msgspec.msgpack.encode),
        st.lists(st.integers(-(2**63), 2**64 - 1) | st.binary(max_size=70)).map(msgspec.msgpack.encode),
        st.lists(
            st.sampled_from(b"\x00\x01\x90\x91\x92\x93\xc4\xc6\xcc\xcd\xce\xcf\xd0\xd1\xd2\xd3\xdc\xdd\xff")
        ).map(bytes),
    )
)
def test_almost_msgpack_ids_and_hashes(data):
    assert_same("parse_msgpack_ids", data)
    assert_same("parse_msgpack_hashes", data)


REMOVALS = st.builds(
    lambda hashes, medium, group: removed(*hashes, medium=medium, group_idx=group),
    st.lists(st.sampled_from([0, 9, 2**64 - 1, b"hash", 300, 301, 302, "bad"]), max_size=2),
    st.sampled_from(["GPU", "GPU", "GPU", "CPU"]),
    st.sampled_from([0, 0, 0, 1]),
)


@st.composite
def stores(draw):
    """Mostly sound, and alike in all but their blocks, so that one can be another's template."""
    hashes = draw(st.lists(st.sampled_from([0, 200, -5, 2**64 - 1, b"hash"]), max_size=3))
    ids = list(range(4 * len(hashes) + draw(st.sampled_from([0, 0, 0, 0, 4, 1]))))
    entries = st.sampled_from([None, [], [""], ["sql"], ["salt"], [["cat", -1]], [["cat", 1]]])
    extras = st.none() | entries.map(lambda entry: [entry] * len(hashes)) | st.lists(entries, max_size=3)
    fields = {
        "extra_keys": extras,
        "lora_name": st.just("sql"),
        "lookahead_token_ids": st.sampled_from([None, [[]], [[7]]]),
        "cache_salt": st.sampled_from([None, "", "s"]),
        "group_idx": st.just(1),
    }
    chosen = {name: draw(fields[name]) for name in draw(st.sets(st.sampled_from(sorted(fields)), max_size=2))}
    tokens = draw(st.sampled_from([ids, ids, [[n, n + 1] for n in ids]]))
    return stored(hashes, tokens, draw(st.sampled_from([None, 9, -9, b"hash"])), **chosen)


@settings(max_examples=1500)
@given(
    st.lists(stores().map(lambda store: [store]) | st.lists(REMOVALS, max_size=4), max_size=3),
    st.sampled_from([dict, as_array]),
    st.sampled_from([[], [None], [3], [-1], [70_000]]),
)
def test_a_batch_made_from_templates_is_what_the_decoder_makes(parts, form, rank):
    payload = msgspec.msgpack.encode([1.5, [form(event) for part in parts for event in part], *rank])
    expected = with_removals_joined(decode_in_full(payload, 5))
    assert [with_removals_joined(decode_batch(payload, 5)) for _ in range(2)] == [expected] * 2


@pytest.fixture
def decoded(monkeypatch):
    """The events that the full decoder gets, which starts with no templates."""
    seen, decode_events = [], decode._decode_events

    def noting(raws):
        seen.extend(map(msgspec.msgpack.decode, raws))
        return decode_events(raws)

    monkeypatch.setattr(decode, "_TEMPLATES", {})
    monkeypatch.setattr(decode, "_decode_events", noting)
    monkeypatch.setattr(decode.core, "read_batch", compiled.read_batch)
    return seen


def test_a_decode_step_is_read_from_the_templates_of_its_first_events(decoded):
    events = [event for n in range(3) for event in (removed(n), stored([10 + n], parent=9 + n))]
    payload = msgspec.msgpack.encode([1.5, events, None])
    batches = [decode_batch(payload, 5) for _ in range(2)]
    assert decoded == events[:2]
    assert batches == [decode_in_full(payload, 5)] * 2


@pytest.mark.parametrize(
    "odd",
    [
        stored(extra_keys=[["salt"], None, None, None]),
        stored(extra_keys=[None, [["cat", 1]], [["cat", -3]], None]),
        stored(cache_salt="salt"),
        stored([], []),
        {"type": "AllBlocksCleared"},
    ],
)
def test_a_steps_removals_are_read_as_one_event_whatever_is_beside_them(decoded, odd):
    hashes, places = list(range(2**40, 2**40 + 500)), []
    payload = msgspec.msgpack.encode([1.5, [removed(6), odd, *map(removed, hashes), odd, removed(7)], 0])
    batch = decode_batch(payload, 0, places)
    assert decoded == [removed(6), odd, odd]
    assert (places, list(batch.events[2].hashes)) == ([0, 1, 2, 502, 503], hashes)
    assert batch == with_removals_joined(decode_in_full(payload))


def test_a_run_that_gets_no_template_is_split_only_once(decoded):
    events = [{"type": "AllBlocksCleared", "block_hashes": [1]}] * 50
    assert len(decode_batch(msgspec.msgpack.encode([1.5, events])).events) == 50
    assert len(decoded) == 1 + 50


def test_a_batch_of_too_many_events_is_left_to_the_decoder():
    payload = msgspec.msgpack.encode([1.5, [removed(1), removed(2)]])
    kinds = decode._decode_and_learn, Batch, Stored, Removed
    assert compiled.read_batch(payload, 0, 2, decode._TEMPLATES, *kinds, None)
    assert compiled.read_batch(payload, 0, 1, decode._TEMPLATES, *kinds, None) is None


@given(ANY_MSGPACK, IDS)
def test_a_templates_key_leaves_out_the_blocks_and_keeps_all_else(other, ids):
    def keys(hashes, tokens, parent, other):
        store, found = stored(hashes, tokens, parent, extra_keys=[["a"]] * len(hashes)), []
        payload = msgspec.msgpack.encode([1.5, [{"other": other} | store, as_array(store)], 2])
        compiled.read_batch(payload, 0, 2, {}, lambda _, key: found.append(key) or 1, Batch, None, None, None)
        return found

    assume(len(msgspec.msgpack.encode(other)) < 300)
    of_map, of_array = keys([1, 2], ids, 7, other)
    assert None not in (of_map, of_array)
    assert keys([3], [4], None, other) == [of_map, of_array]
    assert keys([1, 2], ids, 7, [other])[0] != of_map


@settings(max_examples=500)
@given(
    IDS,
    st.integers(-1, 9),
    st.integers(-1, 9),
    st.integers(0, 2**64 - 1),
    st.integers(0, 17),
    st.integers(-1, 4),
)
def test_chain_keys(ids, start, count, seed, step, lookahead):
    assert_same("chain_keys", array("I", ids), start, count, seed, step, lookahead)


def _contents(table):
    hashes, keys, repeated, counts = table.dump()
    return dict(zip(hashes, keys, strict=True)), dict(zip(repeated, counts, strict=True))


def _words(rng, most):
    return array("Q", (rng.randrange(most) << rng.choice([0, 40]) for _ in range(rng.randrange(600))))


@pytest.mark.parametrize("seed", range(3))
def test_copy_tables_agree_as_they_grow_and_shrink(seed):
    rng, tables = random.Random(seed), (compiled.CopyTable(), plain.CopyTable())
    for turn in range(900):
        hashes = _words(rng, 8000)
        keys = array("Q", (rng.choice([0, h + 1, h + 2]) for h in hashes))
        if rng.random() < (0.9 if 100 < turn < 850 else 0.1):
            results = [table.remove(hashes) for table in tables]
        else:
            method = rng.choice(["add", "add", "name"])
            results = [getattr(table, method)(hashes, keys) for table in tables]
        assert results[0] == results[1]
        filled = [keys[:], keys[:]]
        states = [
            (len(t), t.unnamed, t.get(turn), t.fill(hashes, k), k)
            for t, k in zip(tables, filled, strict=True)
        ]
        assert states[0] == states[1]
        if not turn % 50:
            counts = array("Q", (rng.choice([0, 1, 2**40]) for _ in hashes[:3]))
            for table in tables:
                table.add_copies(hashes[:3], counts)
            assert _contents(tables[0]) == _contents(tables[1])
    drained = [sorted(key for _ in range(256) for key in table.pop_keys()) for table in tables]
    assert drained[0] == drained[1] != []
    assert [(len(table), table.unnamed, *_contents(table)) for table in tables] == [(0, 0, {}, {})] * 2


@pytest.mark.parametrize(("seed", "slots"), [(0, [0]), (1, [0, 1, 2]), (2, [3, 61, 64, 1000])])
def test_holder_tables_agree_as_they_grow_and_shrink(seed, slots):
    rng, tables = random.Random(seed), (compiled.HolderTable(), plain.HolderTable())
    for turn in range(700):
        keys, slot = _words(rng, 30_000), rng.choice(slots)
        method = "add" if rng.random() < (0.9 if turn < 300 else 0.1) else "remove"
        results = [
            (getattr(table, method)(slot, keys), len(table), table.runs(keys[::-1])) for table in tables
        ]
        assert results[0] == results[1]
    for slot in slots:
        tables[0].remove(slot, array("Q", (key << shift for key in range(30_000) for shift in (0, 40))))
    assert len(tables[0]) == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: compiled.chain_keys(array("B", bytes(16)), 0, 1, 0, 16, 0),
        lambda: compiled.chain_keys(array("I", [1]), 0, 2**62, 0, 4, 0),
        lambda: compiled.chain_keys(array("I", [1]), 2**62, 0, 0, 1, 2**62),
        lambda: compiled.CopyTable().add(array("Q", [1, 2]), array("Q", [1])),
        lambda: compiled.CopyTable().fill(array("Q", [1]), array("B", [0])),
        lambda: compiled.CopyTable().remove(None),
        lambda: compiled.HolderTable().add(-1, array("Q", [1])),
        lambda: compiled.HolderTable().runs(array("I", [1])),
    ],
)
def test_the_compiled_core_refuses_what_would_take_it_out_of_bounds(misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse()


def test_both_cores_take_the_same_messages_from_a_socket():
    sent = [[b"topic", bytes(8), b"x" * 70_000], [b""], [b"a", b"", b"c", b"d"], *[[b"small"] * 3] * 5]
    with zmq.Context() as context, context.socket(zmq.PULL) as inbox, context.socket(zmq.PUSH) as engine:
        engine.connect(f"tcp://127.0.0.1:{inbox.bind_to_random_port('tcp://127.0.0.1')}")
        descriptors = set()
        for core in (compiled, plain):
            assert core.receive_messages(inbox, 3, 1000) == ([], True)
            for frames in sent:
                engine.send_multipart(frames)
            runs = []
            while sum(map(len, runs)) < len(sent) and inbox.poll(20_000):
                alike, is_empty = core.receive_messages(inbox, 3, 1000)
                assert [{frames[0] for frames in run} for run, _ in alike] == [
                    {topic} for topic, _ in groupby(frames[0] for run, _ in alike for frames in run)
                ]
                messages = [(frames, descriptor) for run, descriptor in alike for frames in run]
                assert is_empty == (bool(runs) and len(messages) < 3)
                runs.append(messages)
            assert [frames for run in runs for frames, _ in run] == sent
            assert (len(runs[0]), max(map(len, runs)) <= 3) == (1, True)
            descriptors |= {descriptor for run in runs for _, descriptor in run}
        assert len(descriptors) == 1
        assert min(descriptors) > 2


def column(rng, count, below):
    return array("Q", [rng.randrange(below) for _ in range(count)])


def amounts(rng, count, choices):
    return array("d", rng.choices(choices, k=count))


@pytest.mark.parametrize("seed", range(200))
def test_streams_are_sorted_alike(seed):
    rng, forms = random.Random(seed), array("Q")
    slots = rng.sample(range(200), 200)
    for _ in range(rng.choice([0, 1, 5, 60])):
        kind = rng.randrange(4)
        forms.extend([kind, kind, *(slots.pop() for _ in range(kind))])
    holders = [2**220 - 1, 0, rng.getrandbits(220), rng.getrandbits(30), 1 << rng.randrange(200)]
    edges = [(16 * number, rng.choice(holders)) for number in range(rng.randrange(12))]
    assert_same("sort_alike", forms, edges)


@pytest.mark.parametrize("seed", range(200))
def test_the_loops_of_a_pick(seed):
    rng = random.Random(seed)
    count, size = rng.choice([0, 1, 3, 40]), 50
    rows, running = column(rng, count, size), amounts(rng, size, [0, 2048, 9000.5])
    assert_same("take", running, column(rng, count, size + 5))
    assert_same("take", column(rng, size, 2**64), rows)
    assert_same("bounds", running[:count])
    shared = [(dict.fromkeys(column(rng, 9, size), 1), 16 * rng.randrange(99)) for _ in range(3)]
    assert_same("tokens_with", running, rows, 8192, shared)
    saved, requests = amounts(rng, count, [0, 100.5, 2048, 8192]), amounts(rng, count, [0, 1, 2.5, 99])
    figures = saved, amounts(rng, count, [0, 64]), requests, running[:count]
    prices = rng.choice([[(8192, 65536.0)], [(16, 40.0), (2048, 3000.1), (8192, 52152.1)]])
    capacities = amounts(rng, count, [4096, float("inf")])
    assert_same("find_cheapest", *figures, capacities, prices, (64.0, 64.0, 2.0, 0.01, 0.9))
    passed_over, last_used = column(rng, size, 9), column(rng, size, 9)
    assert_same("draw", rows, column(rng, size, 2**63), passed_over, rng.randbytes(rng.choice([0, 8])), 6)
    ours, twins = (passed_over[:], last_used[:]), (passed_over, last_used)
    assert compiled.pass_over(rows, *ours, 8) == plain.pass_over(rows, *twins, 8)
    assert ours == twins


def test_the_compiled_loops_stay_within_their_columns():
    one, far, figure = array("Q", [0]), array("Q", [1]), array("d", [0])
    with pytest.raises(IndexError):
        compiled.pass_over(far, one, one, 1)
    with pytest.raises(IndexError):
        compiled.tokens_with(figure, one, 1, [({1: 1}, 16)])
    with pytest.raises(ValueError, match="differ in length"):
        compiled.find_cheapest(figure, figure, figure, figure * 2, figure, [], (1, 1, 1, 1, 1))
    with pytest.raises(ValueError, match="cut short"):
        compiled.sort_alike(array("Q", [1, 2, 0]), [])


@pytest.mark.parametrize("seed", range(200))
def test_a_search_asks_and_finds_the_same(seed):
    rng = random.Random(seed)
    scheme, sizes = Scheme(4, rng.randrange(2)), rng.sample([4, 8, 12, 2**70], rng.randint(1, 3))
    by_size = {size: 7 << 50 * number for number, size in enumerate(sizes)}
    style, unbounded = KeyStyle(scheme, True, True, 0), rng.choice([0, 0, 2])
    group = KeyGroup(style, by_size, math.lcm(*sizes), 1 | 1 << 50, unbounded)
    tokens, wanted = array("I", range(rng.choice([0, 4, 5, 99, 400]))), rng.choice([-1, rng.getrandbits(110)])
    marked = partial(step_keys, tokens, scheme=scheme, marks=[media_mark(9, "x", None)])
    options = (rng.choice([4, 20, 2**80]), 2, rng.choice([28, 2**40])), rng.choice([None, marked])
    ours, twin = (core.Search(tokens, seed, group, wanted, *options) for core in (compiled, plain))
    answers = []
    while asked := twin.go_on(answers):
        assert ours.go_on(answers) == asked
        answers = [[(1, rng.choice([2**110 - 1, rng.getrandbits(110)])) for _ in keys] for keys in asked]
    assert ours.go_on(answers) == []
    assert (ours.edges, ours.keys) == (twin.edges, twin.keys)


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_made_the_same(seed):
    rng = random.Random(seed)
    worths = [(0.0, 0, {}, ()), *((rng.choice([0.25, 0.5]), n, {"gpu": n}, ()) for n in (16, 32, 48))]
    heads = [(f"pod-{number}", 0, "live", bool(number % 2)) for number in range(rng.choice([0, 2, 20]))]
    assert_same("make_rows", PodScore, heads, column(rng, len(heads), 4), worths, bool(seed % 2))


@given(st.lists(st.sampled_from([b"POST ", b"0", b"7", b"9" * 17, b" ", b"\r\n", b"\r", b"{}"]), max_size=6))
def test_heads_are_matched_the_same(pieces):
    for start in b"", b"POST ", b"POST 1":
        assert_same("match_head", start + b"".join(pieces), b"POST ", b"\r\n")
