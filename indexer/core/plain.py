"""The core in plain Python: the definition of each primitive, the tests' oracle, and the fallback."""

import re
from array import array
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import accumulate, groupby, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from xxhash import xxh64_intdigest

from kvindex.indexer.buffers import Column, Edges, EngineHashes, Figures, Keys, Tokens

if TYPE_CHECKING:
    import zmq

NAME = "python"

BY_SCORE = attrgetter("score")

_T = TypeVar("_T")
_Number = TypeVar("_Number", int, float)

_GATHERED_BLOCKS, _GATHERED_REMOVALS = 64, 1024
_MIXER = 0x5851F42D4C957F2D
_DIGITS = re.compile(rb"\d{1,18}")
_JSON_IDS = msgspec.json.Decoder(list[int])
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MSGPACK_IDS = msgspec.msgpack.Decoder(list[int])
_MSGPACK_PAIRS = msgspec.msgpack.Decoder(list[tuple[int, int]])
_MSGPACK_HASHES = msgspec.msgpack.Decoder(list[int | bytes])


def parse_json_ids(data: bytes, start: int, limit: int) -> tuple[Tokens, int]:
    """Read the JSON array that opens at `data[start]`. Returns its ids and the offset after it.

    Raises OverflowError for more than `limit` items, ValueError unless all are integers in [0, 2^32).

    >>> parse_json_ids(b'{"ids": [1, 20]}', 8, 100)
    (array('I', [1, 20]), 15)
    """
    end = data.find(b"]", start) + 1
    if start < 0 or not end or data[start] != ord("["):
        raise ValueError("not an array of token ids")
    text = data[start:end]
    if text.count(b",") >= limit:
        raise OverflowError("too many token ids")
    if b"-" in text:
        raise ValueError("not an array of token ids")
    try:
        return array("I", _JSON_IDS.decode(text)), end
    except (msgspec.DecodeError, OverflowError):
        raise ValueError("not an array of token ids") from None


def match_head(data: bytes, before: bytes, after: bytes) -> tuple[int, int]:
    """Match `before`, up to 18 digits and `after` at the start. Returns the end and the number, or zeros."""
    digits = _DIGITS.match(data, len(before)) if data.startswith(before) else None
    if digits and data.startswith(after, digits.end()):
        return digits.end() + len(after), int(digits[0])
    return 0, 0


def measure_json(data: bytes) -> tuple[int, int]:
    """How deeply a JSON text nests, and how many strings, arrays and objects it has. It need not be valid."""
    rest, strings = _JSON_STRING.subn(b"", data)
    brackets = rest.translate(None, _NOT_BRACKETS)
    depth = max(accumulate((1 if bracket in b"[{" else -1 for bracket in brackets), initial=0))
    return depth, strings + brackets.count(b"[") + brackets.count(b"{")


def parse_msgpack_ids(data: bytes | msgspec.Raw) -> tuple[Tokens, bool]:
    """Read a msgpack array of token ids, and say whether they came as overlapping pairs.

    `[[1, 2], [2, 3]]` gives the ids 1, 2, 3. Raises ValueError for anything else.
    """
    try:
        try:
            return array("I", _MSGPACK_IDS.decode(data)), False
        except msgspec.ValidationError:
            firsts, seconds = zip(*_MSGPACK_PAIRS.decode(data), strict=True)
        if firsts[1:] == seconds[:-1]:
            return array("I", (*firsts, seconds[-1])), True
    except (msgspec.DecodeError, OverflowError):
        pass
    raise ValueError("token_ids must be integers in [0, 2^32), or overlapping pairs of them")


def read_batch(
    payload: bytes,
    rank: int,
    max_events: int,
    templates: dict[bytes, tuple[int, int, Any, Any]],
    decode: Callable[[bytes, bytes | None], Any],
    batch: type[_T],
    stored: type,
    removed: type,
    places: list[int] | None,
) -> _T | None:
    """Make a batch of the three types given, or return None if anything about it is unsound.

    A stream's events differ in their blocks and little else, so their other bytes are the key to a template.
    A store's is its block size, its tokens after the last block, its form and its adapter. A removal's is
    0, 0, its medium and its group, and removals in a row with one key are joined. An event that fits none
    goes to `decode`, with any key. `places` gets each event's place in the payload, and `rank` is for a
    batch that names none. All this gains nothing without a compiler, so here no batch is read.
    """
    return None


def gather_events(
    events: list[Any],
    start: int,
    usual: dict[tuple[int, Any], tuple[Any, int, int, int]],
    holders: Collection[Any],
    room: int,
    root: int,
    stored: type[Any],
    removed: type[Any],
) -> tuple[int, dict[int, EngineHashes], dict[int, tuple[EngineHashes, Keys]], list[tuple[Any, int]]]:
    """Turn the GPU's events from `start` on into one removal and then one store a group. Changes nothing.

    A store must fit in `room`, and have the `usual` form of its group and adapter, which comes with its step,
    its lookahead and the steps in a block. It must follow a block that `holders` or an earlier store has
    named. Or, given a `root` key, it may be several blocks with no parent or adapter, whose first is new.
    Gathering stops at any other event, at one whose order matters, and after a few stored blocks
    or many removed ones. Returns where it stopped, the hashes to remove, the hashes and keys to store,
    and each store's seed.
    """
    stop, num_stored, num_removed = max(start, 0), 0, 0
    removals: dict[int, Any] = {}
    stores: dict[int, Any] = {}
    placed: list[tuple[Any, int]] = []
    gone: set[int] = set()
    come: dict[int, int] = {}
    while stop < len(events) and num_stored < _GATHERED_BLOCKS and num_removed < _GATHERED_REMOVALS:
        event = events[stop]
        if type(event) is removed and event.medium == "GPU":
            hashes, group = event.hashes, event.group
            if come and not come.keys().isdisjoint(hashes):
                break
            gone.update(hashes)
            num_removed += len(hashes)
            removals[group] = removals[group] + hashes if group in removals else hashes
        elif type(event) is stored and (parent := event.parent) != 0 and parent not in gone:
            hashes, group = event.hashes, event.form.group
            form, step, lookahead, stride = usual.get((group, event.adapter), (None, 0, 0, 0))
            if event.form != form or not event.dense or event.marks or event.salt:
                break
            if parent:
                seed = next(filter(None, (each.blocks.get(parent) for each in holders)), come.get(parent))
            elif event.adapter is None and len(hashes) > 1 and hashes[0] not in come:
                seed = 0 if any(hashes[0] in each.blocks for each in holders) else root
            else:
                break
            if num_stored + len(hashes) > room or not seed or come.get(parent, seed) != seed:
                break
            keys = chain_keys(event.tokens, 0, len(hashes) * stride, seed, step, lookahead)[
                stride - 1 :: stride
            ]
            if come and any(come.get(each, key) != key for each, key in zip(hashes, keys, strict=True)):
                break
            for engine_hash, key in zip(hashes[:_GATHERED_BLOCKS], keys, strict=False):
                come.setdefault(engine_hash, key)
            num_stored += len(hashes)
            placed.append((event, seed))
            so_far = stores.get(group)
            stores[group] = (so_far[0] + hashes, so_far[1] + keys) if so_far else (hashes, keys)
        else:
            break
        stop += 1
    return stop, removals, stores, placed


def parse_msgpack_hashes(data: bytes | msgspec.Raw) -> EngineHashes:
    """Read a msgpack array of engine hashes: integers modulo 2^64, and the XXH64 of byte strings."""
    try:
        hashes = _MSGPACK_HASHES.decode(data)
    except msgspec.DecodeError:
        raise ValueError("block_hashes must be integers or bytes") from None
    return EngineHashes(array("Q", [h % 2**64 if isinstance(h, int) else xxh64_intdigest(h) for h in hashes]))


def receive_messages(
    socket: "zmq.Socket[bytes]", most: int, most_bytes: int
) -> tuple[list[tuple[list[list[bytes]], int]], bool]:
    """Take waiting messages up to either limit, and say whether the socket was then found empty.

    A message is its frames. They come in runs of one first frame and one connection, with its descriptor.
    """
    import zmq  # The library's users need not load it.

    runs: list[tuple[list[list[bytes]], int]] = []
    with suppress(zmq.Again):
        while most > 0 and most_bytes > 0:
            frame = first = socket.recv(zmq.NOBLOCK, copy=False)
            frames, descriptor = [frame.bytes], -1
            while frame.more:
                frame = socket.recv(zmq.NOBLOCK, copy=False)
                frames.append(frame.bytes)
            with suppress(zmq.ZMQError):
                descriptor = first.get(zmq.SRCFD)
            if not runs or (runs[-1][0][0][0], runs[-1][1]) != (frames[0], descriptor):
                runs.append(([], descriptor))
            runs[-1][0].append(frames)
            most, most_bytes = most - 1, most_bytes - sum(map(len, frames))
        return runs, False
    return runs, True


def chain_keys(tokens: Tokens, start: int, count: int, seed: int, step: int, lookahead: int) -> Keys:
    """Hash `count` steps from `tokens[start]` on, each with its lookahead and seeded by the one before."""
    if start < 0 or count < 0 or step < 1 or lookahead < 0 or start + count * step + lookahead > len(tokens):
        raise ValueError("the steps lie outside the tokens")
    data = tokens[start : start + count * step + lookahead].tobytes()
    width = 4 * (step + lookahead)
    keys = array("Q")
    for offset in range(0, 4 * count * step, 4 * step):
        seed = xxh64_intdigest(data[offset : offset + width], seed)
        keys.append(seed)
    return keys


class CopyTable:
    """One holder's blocks: engine hash → block key and number of copies.

    A block whose key is 0 is unnamed. Its copies are counted all the same, so it can be named later.
    """

    def __init__(self) -> None:
        self._keys: dict[int, int] = {}
        self._spare_copies: dict[int, int] = {}
        self.unnamed = 0

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, engine_hash: int) -> bool:
        return engine_hash in self._keys

    def get(self, engine_hash: int) -> int:
        """The block's key, or 0."""
        return self._keys.get(engine_hash, 0)

    def fill(self, hashes: EngineHashes, keys: Keys) -> int:
        """Replace each 0 in `keys` by the key known here. Returns how many are still 0."""
        for i, (engine_hash, key) in enumerate(zip(hashes, keys, strict=True)):
            if not key:
                keys[i] = self._keys.get(engine_hash, 0)
        return keys.count(0)

    def add(self, hashes: EngineHashes, keys: Keys) -> Keys:
        """Count one more copy of each block. Returns the keys of blocks that were absent or unnamed."""
        gained = array("Q")
        for engine_hash, key in zip(hashes, keys, strict=True):
            known = self._keys.get(engine_hash)
            if known is None:
                self._keys[engine_hash] = key
                if key:
                    gained.append(key)
                else:
                    self.unnamed += 1
            else:
                self._spare_copies[engine_hash] = min(self._spare_copies.get(engine_hash, 0) + 1, 2**32 - 2)
                if key and not known:
                    self._name(engine_hash, key, gained)
        return gained

    def name(self, hashes: EngineHashes, keys: Keys) -> Keys:
        """Give keys to those of the blocks that are here and unnamed. Returns the keys given."""
        gained = array("Q")
        for engine_hash, key in zip(hashes, keys, strict=True):
            if key and self._keys.get(engine_hash) == 0:
                self._name(engine_hash, key, gained)
        return gained

    def _name(self, engine_hash: int, key: int, gained: Keys) -> None:
        self._keys[engine_hash] = key
        self.unnamed -= 1
        gained.append(key)

    def remove(self, hashes: EngineHashes) -> Keys:
        """Count one copy less of each block that is here. Returns the keys of those now gone."""
        lost = array("Q")
        for engine_hash in hashes:
            if spare := self._spare_copies.pop(engine_hash, 0):
                if spare > 1:
                    self._spare_copies[engine_hash] = spare - 1
            elif key := self._keys.pop(engine_hash, None):
                lost.append(key)
            elif key == 0:
                self.unnamed -= 1
        return lost

    def dump(self) -> tuple[Keys, Keys, Keys, Keys]:
        """Every hash and its key, then the hashes with several copies, and their copies less one."""
        keys, spare = self._keys, self._spare_copies
        return array("Q", keys), array("Q", keys.values()), array("Q", spare), array("Q", spare.values())

    def add_copies(self, hashes: EngineHashes, counts: Keys) -> None:
        """Count that many more copies of each block that is here, up to 2^32 - 1 in all."""
        for engine_hash, count in zip(hashes, counts, strict=True):
            if count and engine_hash in self._keys:
                spare = self._spare_copies.get(engine_hash, 0) + count
                self._spare_copies[engine_hash] = min(spare, 2**32 - 2)

    def pop_keys(self) -> Keys:
        """Drop a small share of the blocks, whatever their copies. Returns the keys of the named ones."""
        lost = array("Q")
        for _ in range(min(len(self._keys), 4096)):
            engine_hash, key = self._keys.popitem()
            self._spare_copies.pop(engine_hash, None)
            if key:
                lost.append(key)
            else:
                self.unnamed -= 1
        return lost


class HolderTable:
    """Block key → the set of its holders, as an integer with one bit for each holder's slot."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, slot: int, keys: Keys) -> Keys:
        """Make `slot` a holder of the keys. Returns those that it held already."""
        bit, held = 1 << slot, array("Q")
        for key in keys:
            holders = self._holders.get(key, 0)
            if holders & bit:
                held.append(key)
            else:
                self._holders[key] = holders | bit
        return held

    def remove(self, slot: int, keys: Keys) -> None:
        """Take `slot` from the holders of the keys."""
        others = ~(1 << slot)
        for key in keys:
            if holders := self._holders.pop(key, 0) & others:
                self._holders[key] = holders

    def runs(self, keys: Keys) -> list[tuple[int, int]]:
        """Cut the keys where their holders change: (number of keys, holders) for each piece."""
        pieces = groupby(map(self._holders.get, keys, repeat(0)))
        return [(len(list(piece)), holders) for holders, piece in pieces]


class Search:
    """The lookup of a prompt for the `wanted` holders of a `KeyGroup`.

    The prompt is hashed and looked up in growing windows, until no hit can go further. So a miss is cheap.
    `windows` has the tokens of the first, their growth, and the most tokens of any.
    `make_keys(start, stop, seed)` is given if tokens alone do not decide the keys.
    """

    def __init__(
        self,
        tokens: Tokens,
        root: int,
        group: Any,
        wanted: int,
        windows: tuple[int, int, int],
        make_keys: Callable[[int, int, int], Keys] | None,
    ) -> None:
        self.edges: Edges = []
        self.keys: list[Keys] = []
        """Those of each window so far."""
        self._tokens, self._seed, self._group, self._wanted = tokens, root, group, wanted
        self._make_keys = make_keys
        step, lookahead = group.style.scheme
        self._end = max(0, len(tokens) - lookahead) // step * step
        self._window, self._growth, self._widest = windows
        self._start = self._stop = self._held = 0

    def go_on(self, answers: list[list[tuple[int, int]]]) -> list[Keys]:
        """Take the runs of the keys last asked for. Returns the next of each size, or none at the end."""
        group, (step, lookahead) = self._group, self._group.style.scheme
        if self.keys:
            self._note(answers)
            self._start, self._window = self._stop, self._window * self._growth
            if self._start >= self._end or not (
                self._held & group.unbroken or self._wanted & group.unbounded
            ):
                for size, holders in group.holders_by_size.items():
                    if holders & self._held:
                        self.edges.append((self._start - self._start % size, holders & self._held))
                return []
        elif not self._end:
            return []
        start, self._window = self._start, min(self._window, self._widest)
        self._stop = min(start + self._window + -self._window % group.common_size, self._end)
        if self._make_keys:
            keys = self._make_keys(start, self._stop, self._seed)
        else:
            keys = chain_keys(self._tokens, start, (self._stop - start) // step, self._seed, step, lookahead)
        self.keys.append(keys)
        self._seed = keys[-1]
        return [keys[size // step - 1 :: size // step] for size in group.holders_by_size]

    def _note(self, answers: list[list[tuple[int, int]]]) -> None:
        for (size, holders), runs in zip(self._group.holders_by_size.items(), answers, strict=True):
            position = self._start
            for count, now in runs:
                if changed := (self._held ^ now) & holders & self._wanted:
                    self.edges.append((position, changed))
                    self._held ^= changed
                position += count * size


def make_rows(
    row_type: Callable[..., _T], heads: list[Any], labels: Column, worths: list[Any], wants_zeros: bool
) -> list[_T]:
    """Join each candidate's head to the hit that its label names. The rows are best first."""
    hits = zip(heads, map(worths.__getitem__, labels), strict=True)
    rows = [
        row_type(name, rank, score, cached, tiers.copy(), state, is_exact)
        for (name, rank, state, is_exact), (score, cached, tiers, _) in hits
        if cached or wants_zeros
    ]
    return sorted(rows, key=BY_SCORE, reverse=True)


def sort_alike(forms: Column, edges: Edges) -> tuple[Column, list[tuple[int, dict[int, list[int]]]]]:
    """Give one label to the streams of a kind whose slots are, one for one, in the same edges.

    `forms` has, for each stream in turn, its kind, its number of slots, and those slots.
    Returns each stream's label, and for each label from 1 on, its first stream's place and spans by slot.
    """
    trails: dict[int, list[int]] = {}
    for number, (_, holders) in enumerate(edges):
        while holders:
            slot = holders.bit_length() - 1
            holders ^= 1 << slot
            trails.setdefault(slot, []).append(number)
    labels, cases, at = array("Q"), [], 0
    known: dict[object, int] = {}
    while at < len(forms):
        kind, slots = forms[at], forms[at + 2 : at + 2 + forms[at + 1]]
        case = kind, *(tuple(trails.get(slot, ())) for slot in slots)
        if case not in known:
            spans = {slot: [edges[number][0] for number in trails[slot]] for slot in slots if slot in trails}
            cases.append((len(labels), spans))
            known[case] = len(cases)
        labels.append(known[case])
        at += 2 + len(slots)
    return labels, cases


def take(values: "array[_Number]", places: Column) -> "array[_Number]":
    """Return the value at each place. A place past the end gives 0."""
    taken, size = values[:0], len(values)
    taken.extend([values[place] if place < size else 0 for place in places])
    return taken


def bounds(values: Figures) -> tuple[float, float]:
    return min(values, default=0), max(values, default=0)


def pass_over(rows: Column, passed_over: Column, last_used: Column, clock: int) -> int:
    """Count one more pick for each row, once, and note its moment. Returns the highest count."""
    for row in rows:
        passed_over[row] += last_used[row] != clock
        last_used[row] = clock
    return max((passed_over[row] for row in rows), default=0)


def tokens_with(
    running_tokens: Figures, rows: Column, num_tokens: float, shared: list[tuple[dict[int, int], int]]
) -> Figures:
    """Add a prompt to each row's tokens. `shared` has the rows that have a part already, and its length."""
    had = [0] * len(running_tokens)
    for sharers, length in shared:
        for row in sharers:
            had[row] += length
    return array("d", [running_tokens[row] + num_tokens - had[row] for row in rows])


def find_cheapest(
    saved: Figures,
    queued: Figures,
    requests: Figures,
    running: Figures,
    capacities: Figures,
    prices: list[tuple[float, float]],
    weights: tuple[float, float, float, float, float],
) -> Column:
    """Return the places of the candidates that cost least.

    `prices` has places in the prompt, each with the price of all tokens before it. It rises evenly between
    them. A candidate pays for the tokens that it does not save, and for its load as in docs/routing.md.
    """
    request_tokens, max_imbalance, memory_weight, roomy_weight, full_share = weights
    most_requests = min(requests, default=0) + max_imbalance
    price_by_saved = {tokens: _price_of(tokens, prices) for tokens in set(saved)}
    costs = {
        place: price_by_saved[saved[place]]
        + (queued[place] + request_tokens * requests[place])
        + memory_weight * (roomy_weight * tokens + max(0, tokens - full_share * capacities[place]))
        for place, tokens in enumerate(running)
        if requests[place] <= most_requests
    }
    least = min(costs.values(), default=0)
    return array("Q", [place for place, cost in costs.items() if cost == least])


def _price_of(saved: float, prices: list[tuple[float, float]]) -> float:
    start = before = 0.0
    for end, total in prices:
        if saved < end:
            return prices[-1][1] - ((total - before) / (end - start) * (saved - start) + before)
        start, before = end, total
    return 0


def draw(rows: Column, name_hashes: Column, passed_over: Column, key: bytes, patience: int) -> int:
    """Return the place of the row that a key of 8 bytes draws, or with no key, of the most passed over.

    Rows that have been passed over more than `patience` times go first.
    """
    word = int.from_bytes(key)

    def order(place: int) -> tuple[bool, int]:
        count, mixed = passed_over[rows[place]], (name_hashes[rows[place]] ^ word) * _MIXER
        return count <= patience, (mixed + 2**63) % 2**64 if len(key) == 8 else -count

    return min(range(len(rows)), key=order, default=0)
