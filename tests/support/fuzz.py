"""Fuzz targets. `make fuzz` runs each under atheris, with the core built with AddressSanitizer.

python -m tests.support.fuzz TARGET SECONDS [libFuzzer's options, and a corpus folder or a file to run again]
"""

import gc
import json
import logging
import os
import random
import struct
import sys
import tempfile
from array import array
from base64 import b64decode
from contextlib import closing, suppress
from pathlib import Path
from types import FunctionType

import msgspec
from msgspec.msgpack import Ext, encode
from xxhash import xxh3_64

from kvindex.app.bodies import ScoreBody, parse_body
from kvindex.app.settings import Settings
from kvindex.errors import QueryError, SavedStateError, TooLargeError
from kvindex.indexer import core
from kvindex.indexer.backends.snapshot import MAGIC, VERSION, SnapshotReader, write_snapshot
from kvindex.indexer.core import plain
from kvindex.indexer.events.decode import decode_batch, decode_in_full
from kvindex.indexer.events.topics import Origin, is_name
from kvindex.indexer.index.ledger import records
from kvindex.indexer.index.saving import encode_stored
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import MediaItem, Query, Target
from tests.support.local_fleet import LocalFleet
from tests.support.recorded import COMPLETE, lines_of
from tests.support.saved_streams import send_before
from tests.support.wire import (
    CLEARED,
    PROMPT,
    as_array,
    as_sglang,
    blocks,
    removed,
    stored,
    tokenless,
    with_removals_joined,
)

MAX_INPUT_BYTES = 8192
SEPARATOR = b"\xc1|\xc1"
"""Between the parts of an input: a byte of settings, then messages or frames, each led by one byte."""

_BODY_SETTINGS = Settings(max_prompt_tokens=40, max_nesting=20)


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, OverflowError) as error:
        return type(error), str(error)


def _assert_same(name, *arguments):
    assert _outcome(getattr(core, name), *arguments) == _outcome(getattr(plain, name), *arguments), name


def _exactly(data):
    """A buffer with no spare byte after it, as `bytes` has, to hide a read past the end."""
    buffer = array("B", [0]) * len(data)
    memoryview(buffer)[:] = data
    return buffer


def _check_splitting(payload):
    """The twin splits nothing, so the decoder is the judge. The first call teaches the second."""
    expected = repr(with_removals_joined(decode_in_full(payload)))
    assert [repr(with_removals_joined(decode_batch(payload))) for _ in range(2)] == [expected] * 2


def fuzz_ids(data):
    for start in {0, data.find(b"["), data.rfind(b"["), len(data)}:
        for limit in (3, 1000, 2**22):
            _assert_same("parse_json_ids", data, start, limit)
    _assert_same("measure_json", data)
    _assert_same("match_head", data, b"[", b",")
    _assert_same("parse_msgpack_ids", _exactly(data))
    _assert_same("parse_msgpack_hashes", _exactly(data))
    _check_splitting(data)
    with suppress(QueryError, TooLargeError):
        body = parse_body(data, ScoreBody, _BODY_SETTINGS)
        if body.tokens is not None:
            fields = json.loads(data.decode(errors="replace"), parse_int=float)
            name = next(name for name in ("token_ids", "prompt", "input") if fields.get(name) is not None)
            prompts = [tokens.tolist() for tokens in (body.tokens, *body.rest)]
            assert prompts in (fields[name], [fields[name]])


def id_seeds():
    ids = [0, 7, 127, 128, 255, 256, 65_535, 65_536, 1_234_567, 12_345_678, 2**32 - 1]
    pairs = [ids[i : i + 2] for i in range(5)]
    options = {"lora": "sql", "cache_salt": "s", "pods": ["a"], "limit": 1, "echo": True, "logprobs": 1}
    media = {"mm_items": [{"id": "cat", "offset": 0, "length": 2}], "truncate_prompt_tokens": -1}
    bodies = [ids, {"token_ids": ids, **options}, {"model": "m", "prompt": [ids], **media}]
    bodies += [{"prompt": pairs}, {"input": pairs}, {"input": ids}]
    bodies += [{"prompt": 'a "[\\'}, {"prompt": ["a"]}, {"messages": [{"prompt": [1], "content": "é"}]}]
    events = [stored(), as_array(blocks(1, 2)), removed(1), CLEARED, stored(tokens=pairs, other={"a": 1.5})]
    packed = [ids, pairs, PROMPT, [-1, -200, -(2**40), 2**64 - 1, b"", bytes(range(45))], [1.5, events, 0]]
    evictions = [removed(1), removed(2**63, 3), removed(), removed(b"hash"), blocks(1, 2), removed(4)]
    packed += [[1.5, evictions, 0], [1.5, list(map(as_array, evictions))]]
    styles = [{"separators": (",", ":")}, {"indent": 1}]
    return [json.dumps(body, **style).encode() for body in bodies for style in styles] + [
        *map(encode, packed)
    ]


def _fleet(flags):
    model = {"eagle_drop": bool(flags & 1), "full_reports": bool(flags & 2)}
    model |= {"offload_chunk_tokens": 8 if flags & 4 else None, "prefix_match_unit": 2 if flags & 8 else None}
    return LocalFleet(model, max_blocks=10 if flags & 16 else 10**6, max_streams=2 if flags & 32 else 16)


def _split(data):
    flags, *parts = data.split(SEPARATOR)
    return sum(flags[:1]), [part for part in parts if part]


def _queries(fleet):
    queries = []
    for model in fleet.by_model:
        prompts = [array("I", PROMPT)]
        prompts += [s._samples[0][0] + array("I", [0, 0]) for s in fleet.streams() if s.has_samples][:1]
        queries += [Query(Target(model, model, None), prompt) for prompt in prompts]
        queries.append(
            Query(Target(model, model, "sql"), prompts[0], "salt", [MediaItem("cat", 5, 6)], ["a"])
        )
    return queries


def _scores(fleet, queries):
    rows = [(query, Scorer(fleet.settings).rank(fleet, query).pods) for query in queries]
    assert all(0 <= row.cached_tokens <= len(query.tokens) for query, pods in rows for row in pods)
    return [[(row.pod, row.dp_rank, row.cached_tokens, row.tiers) for row in pods] for _, pods in rows]


def _use(fleet):
    """All that the service reads from a fleet. A shared store is sent the reports and layouts."""
    _scores(fleet, _queries(fleet))
    encode_stored([(stream.report(), stream.layout) for stream in fleet.streams()])
    return b"".join(write_snapshot(fleet, []))


def load(fleet, snapshot, chunk_size=2**20):
    with closing(SnapshotReader(fleet)) as reader:
        for start in range(0, len(snapshot), chunk_size):
            reader.feed(snapshot[start : start + chunk_size])
        streams = reader.finish()[0]
    for stream in streams:
        fleet.adopt(stream)
    return streams


def _assert_round_trip(fleet, flags):
    copy = _fleet(flags).index
    load(copy, _use(fleet))
    saved = [stream for stream in fleet.streams() if stream.history.messages]
    assert [(s.pod, s.rank, s.last_seq) for s in saved] == [
        (s.pod, s.rank, s.last_seq) for s in copy.streams()
    ]
    # Loading asks the peers for missing parents again, and they may have learned some since.
    if [_waiting(stream) for stream in saved] == [_waiting(stream) for stream in copy.streams()]:
        assert [stream.status().blocks for stream in saved] == [
            stream.status().blocks for stream in copy.streams()
        ]
        queries = _queries(fleet)
        assert _scores(fleet, queries) == _scores(copy, queries)


def _waiting(stream):
    return set(stream.ledger.tables.waiting.by_parent)


def _assert_nothing_is_left(local):
    local.sweep()
    assert (local.statuses(), local.index.table.entries, len(local.index.table._table)) == ([], 0, 0)


def _assert_all_can_go(local):
    for stream in local.index.streams():
        local.index.forget(stream.pod, stream.rank)
    _assert_nothing_is_left(local)


def fuzz_events(data):
    flags, parts = _split(data)
    local, last = _fleet(flags), {}
    for part in parts:
        pod, model = "abca"[part[0] & 3], "other" if part[0] >> 5 == 7 else "m"
        seq = last.get(pod, -1)
        seq = last[pod] = [seq + 1, seq + 1, seq + 1, seq + 3, seq, seq - 2, 0, -1][part[0] >> 2 & 7] % 2**64
        local.index.receive(Origin(pod, model), seq, part[1:])
    _assert_round_trip(local.index, flags)
    _assert_all_can_go(local)


def _stories():
    """Lists of batches, each for one pod."""
    full = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
    window = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 5}
    mamba = {"group_idx": 2, "kv_cache_spec_kind": "mamba"}
    extras = [["sql", "salt"], ["sql", ["cat", 1]], ["sql", "dog", b"embedding"], None]
    pairs = [PROMPT[i : i + 2] for i in range(16)]
    return [
        [[stored()], [removed(14), blocks(3, 4)], [CLEARED, blocks(0, 1), blocks(0, 1)]],
        [[as_array(stored(lora_id=3), 5)], [as_array(removed(13))], [as_array(CLEARED)]],
        [[blocks(2, 4, extra_keys=[[["cat", 1]], None])], [blocks(1, 2)], [blocks(0, 1)]],
        [[stored(), tokenless(12)], [removed(13), tokenless(13)], [blocks(0, 2, medium="STORAGE")]],
        [[stored(lora_name="sql", extra_keys=extras)], [stored([b"a", b"b"])]],
        [
            [stored([12, 14], size=8, **full), stored([13, 14], PROMPT[:16], **window)],
            [blocks(0, 2, **mamba)],
        ],
        [[stored(**full), stored(**window)], [tokenless(11, 12, **window), removed(11, group_idx=1)]],
        [[as_sglang(stored(tokens=pairs, cache_salt="salt"))], [tokenless(11, medium="CPU_PINNED")]],
        [
            [blocks(2, 4, lookahead_token_ids=[[112], [116]])],
            [blocks(0, 2, lookahead_token_ids=[[104], [108]])],
        ],
        [[tokenless(11)], [{"type": "Other"}, 7]],
    ]


def event_seeds():
    def messages(lead, story):
        return [bytes([lead]) + encode([float(i), events, 0]) for i, events in enumerate(story)]

    inputs = [messages(0, story) for story in _stories()]
    inputs += [messages(0, [[stored()]]) + messages(1 | 3 << 2, story) for story in _stories()]
    for name in COMPLETE:
        payloads = [b64decode(line["payload"]) for line in lines_of(name) if line["type"] == "message"]
        inputs.append([b"\0" + payload for payload in payloads if len(payload) < 700][:3])
    return [SEPARATOR.join([b"\0", *parts]) for parts in inputs]


def framed(parts):
    """A snapshot of these frames, each its kind and then its body, with the right checksums."""
    snapshot = MAGIC + struct.pack("<I", VERSION)
    digest = xxh3_64(snapshot)
    for part in parts:
        frame = struct.pack("<cI", part[:1], len(part) - 1) + part[1:]
        digest.update(frame)
        snapshot += frame + digest.digest()
    return snapshot


def frames_of(fleet, sources=()):
    return [frame[:1] + frame[5:-8] for frame in list(write_snapshot(fleet, sources))[1:]]


def fuzz_snapshots(data):
    flags, parts = _split(data)
    local = _fleet(flags)
    fleet = local.index
    try:
        streams = load(fleet, framed(parts) if parts else data, 61 if flags & 64 else 2**20)
    except SavedStateError:
        _assert_nothing_is_left(local)
        return
    assert len(streams) == len(fleet.streams())
    assert all(is_name(stream.pod) and is_name(stream.model) for stream in streams)
    _assert_round_trip(fleet, flags)
    for events in _LATER:
        for stream in streams[:3]:
            payload = encode([2000.0, events, stream.rank])
            fleet.receive(Origin(stream.pod, stream.model), (stream.last_seq + 1) % 2**64, payload)
        _use(fleet)
    _assert_all_can_go(local)


_LATER = [[blocks(3, 4), tokenless(13), blocks(0, 2), removed(12), 7], [CLEARED, stored()]]


def snapshot_seeds():
    fleets = [_fleet(0) for _ in range(1 + len(_stories()))]
    send_before(fleets[0])
    for local, story in zip(fleets[1:], _stories(), strict=True):
        for seq, events in enumerate(story[:2], 1):
            local.send(*events, seq=seq)
    inputs = [frames_of(local.index) for local in fleets]
    place, words = ("GPU", 0), array("Q", [11, 12]).tobytes()
    log = [records.Copied(place, words, words), records.Named(place, words, words)]
    log += [records.Dropped(place, words), records.Released([12]), records.Emptied(place)]
    frames = frames_of(fleets[3].index, [Connect("tcp://127.0.0.1:1", "ipc://replay", "a", "m")])
    inputs.append([*frames[:-1], b"P" + encode(log), frames[-1]])
    return [*(SEPARATOR.join([b"\0", *parts]) for parts in inputs), framed(inputs[1]), framed(inputs[-1])]


_NUMBERS = [*range(-2, 18), 64, 65, 65_535, 65_536, 2**20 - 3, 2**20 - 1, 2**20, 2**20 + 1, -(2**63)]
_NUMBERS += [2**bits - less for bits in (31, 32, 53, 60, 63) for less in (0, 1)] + [2**64 - 1]
_WORDS = ["", "a", "m", "\x1b\n", "ß" * 64, "x" * 513, "GPU", "CPU", "CPU_PINNED", "implied", "sql", "limit"]
_WORDS += ["mamba", "sliding_window", "full_attention"]
_OTHERS = [None, True, False, 0.5, float("nan"), float("inf"), b"", bytes(8), [], [[]], {}, Ext(1, b"")]
_ODD_MSGPACK = [b"\x81\x80\0", b"\x81\x91\x80\0", b"\xa1\xff", b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8]
_ODD_MSGPACK += [b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\x91" * 2000 + b"\0"]
_OTHERS += map(msgspec.Raw, _ODD_MSGPACK)


def _mutate_value(value, rng, mutate_bytes):
    """Change one thing somewhere in a decoded value, mostly keeping its type."""
    if rng.random() < 0.04:
        return rng.choice(rng.choice([_NUMBERS, _WORDS, _OTHERS]))
    if isinstance(value, dict) and value:
        items = _mutate_items(list(value.items()), rng, lambda item: _mutate_pair(item, rng, mutate_bytes))
        return dict(items)
    if isinstance(value, list | tuple) and value:
        return type(value)(
            _mutate_items(list(value), rng, lambda item: _mutate_value(item, rng, mutate_bytes))
        )
    if isinstance(value, bool):
        return not value
    if isinstance(value, bytes):
        return mutate_bytes(value)
    kinds = {int: [_NUMBERS], str: [_WORDS]}.get(type(value), [_NUMBERS, _WORDS, _OTHERS])
    return rng.choice(rng.choice(kinds))


def _mutate_pair(pair, rng, mutate_bytes):
    key, value = pair
    if rng.random() < (0.03 if isinstance(key, str) else 0.3):
        return _mutate_value(key, rng, mutate_bytes), value
    return key, _mutate_value(value, rng, mutate_bytes)


def _mutate_items(items, rng, mutate_item):
    at, chance = rng.randrange(len(items)), rng.random()
    if chance < 0.04:
        del items[at]
    elif chance < 0.1:
        items.insert(rng.randrange(len(items) + 1), items[at])
    elif chance < 0.14:
        items.insert(at, mutate_item(items[at]))
    else:
        items[at] = mutate_item(items[at])
    return items


def mutate(data, seeds, rng, mutate_bytes):
    """Changed bytes seldom get past a decoder, so most changes are made to what they decode to."""

    def mutate_part(part):
        if rng.random() < 0.1:
            return rng.randbytes(1) + part[1:]
        if rng.random() < 0.8:
            with suppress(msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError):
                value = msgspec.msgpack.decode(msgspec.msgpack.decode(part[1:], type=msgspec.Raw))
                return part[:1] + encode(_mutate_value(value, rng, mutate_bytes))
        return mutate_bytes(part)

    (flags, parts), chance = _split(data), rng.random()
    if not parts or chance < 0.05:
        return mutate_bytes(data)
    if chance < 0.1:
        flags = rng.randrange(256)
    elif chance < 0.2:
        at, others = rng.randrange(len(parts) + 1), _split(rng.choice(seeds))[1]
        parts[at:at] = others[rng.randrange(len(others) + 1) :][: rng.randint(1, 2)]
    else:
        parts = _mutate_items(parts, rng, mutate_part)
    return SEPARATOR.join([bytes([flags]), *parts])


TARGETS = {
    "ids": (fuzz_ids, id_seeds),
    "events": (fuzz_events, event_seeds),
    "snapshots": (fuzz_snapshots, snapshot_seeds),
}


def main(name, seconds, *options):
    import atheris

    os.environ.pop("LD_PRELOAD", None)  # The sanitizer's symbolizer cannot start with it.
    logging.disable()
    target, make_seeds = TARGETS[name]
    seeds = make_seeds()
    for function in gc.get_objects():
        if type(function) is FunctionType and str(function.__module__).startswith(
            ("kvindex.indexer", "kvindex.app.bodies")
        ):
            atheris.instrument_func(function)

    gc.freeze()

    def mutator(data, most, seed):
        def mutate_bytes(part):
            return atheris.Mutate(part, 2 * len(part) + 64)

        return mutate(data, seeds, random.Random(seed), mutate_bytes)[:most]

    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(seeds):
            Path(folder, str(number)).write_bytes(seed)
        limits = [
            f"-max_total_time={seconds}",
            f"-max_len={MAX_INPUT_BYTES}",
            "-len_control=0",
            "-timeout=10",
        ]
        limits += ["-malloc_limit_mb=256", "-print_final_stats=1"]
        folders = [] if any(Path(option).is_file() for option in options) else [folder]
        atheris.Setup([sys.argv[0], *limits, *options, *folders], target, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
