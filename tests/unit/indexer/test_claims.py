"""The claim book, against a plain search of every live claim."""

import random
from array import array

import msgspec
import pytest

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import (
    LEAST_BYTES,
    STEP,
    Claim,
    ClaimedPrompt,
    last_key_of,
    prefix_keys_of,
)
from kvindex.indexer.routing.credit import promises
from kvindex.indexer.routing.loads import LoadTable
from kvindex.indexer.scoring.types import Query, Target
from kvindex.indexer.settings import IndexSettings
from tests.support.wire import stored


def query(prompt):
    return Query(Target("m", "m", None), array("I", prompt))


def claim(claim_id, pod, prompt, prefill_tokens=7, layout=None):
    keys = prefix_keys_of(query(prompt))
    claimed = ClaimedPrompt(keys, prefill_tokens, last_key_of(query(prompt), keys, layout))
    return Claim(str(claim_id), "m", pod, 0, (claimed,))


def load(book, pod):
    loads, row = book.loads, book.loads.row_of((pod, 0))
    return loads.requests[row], loads.prefill_tokens[row], loads.running_tokens[row]


def prefixes(prompt):
    return {tuple(prompt[:end]) for end in range(STEP, len(prompt) + 1, STEP)}


@pytest.mark.parametrize("seed", range(20))
def test_the_book_agrees_with_a_search_of_its_live_claims(seed):
    rng, book, made = random.Random(seed), ClaimBook(2**20), {}

    def new_prompt():
        return [n for n in rng.choices((0, 1), (5, 1), k=rng.randrange(14)) for _ in range(STEP // 2)]

    for now in range(150):
        if rng.random() < 0.6:
            made[now] = rng.choice("abc"), new_prompt(), now + rng.randint(1, 40)
            book.add(claim(now, *made[now][:2]), now, made[now][2] - now)
        else:
            made.pop(ended := rng.randrange(now - 20, now), None)
            book.end(str(ended))
        book.expire(now)
        live, asked = [each for each in made.values() if each[2] > now], new_prompt()
        matches = book.match(prefix_keys_of(query(asked)))
        promised = promises(matches, book.loads)
        assert len(book) == len(live)
        for pod in "abc":
            own = [prompt for name, prompt, _ in live if name == pod]
            held = set().union(*map(prefixes, own))
            assert load(book, pod) == (len(own), 7 * len(own), STEP * len(held))
            assert promised.get((pod, 0), 0) == STEP * len(held & prefixes(asked))
        sharers = [sum(tuple(asked[:end]) in prefixes(each[1]) for each in live) for _, end in matches]
        assert [stretch.num_prompts for stretch, _ in matches] == sharers
        assert len(set(sharers)) == len(sharers), "stretches that the same prompts have are one"


def test_a_full_book_ends_the_claims_that_would_end_first():
    book = ClaimBook(3 * LEAST_BYTES, notes_lapses=True)
    for number, seconds in enumerate([600, 4, 4, 4, 4]):
        book.add(claim(number, "a", []), number / 10, seconds)
    assert list(book.live) == ["0", "3", "4"]
    assert book.take_lapsed() == ["1", "2"]
    assert book.dropped == 2


def test_ended_claims_leave_nothing_behind_for_their_holds():
    book = ClaimBook(2**20)
    for number in range(1000):
        book.add(claim(number, "a", [number] * 32), 0, 3600)
        book.end(str(number))
    assert len(book._by_end) < 100


def test_a_prefix_that_two_replicas_claimed_at_once_counts_as_load_only_once():
    book, prefix = ClaimBook(2**20), list(range(2048))
    for n in range(2):
        book.add(claim(n, "a", prefix + [n] * 31, 2048 + 31), 0, 60)
    assert load(book, "a") == (2, 2048 + 2 * 31, 2048 + 2 * STEP)


@pytest.mark.parametrize("size", [1, 4, 16, 48, 128])
@pytest.mark.parametrize("length", [768, 1000])
def test_a_prefill_ends_when_its_last_block_is_on_its_own_pods_gpu(size, length):
    index, book, prompt = LocalIndex(IndexSettings()), ClaimBook(2**20), list(range(length))
    numbers = {"a": 0, "b": 0}

    def store(pod, tokens, **fields):
        count = len(tokens) // size
        hashes = [hash((tokens[0], n)) % 2**63 for n in range(count)]
        event = stored(hashes, tokens[: count * size], size=size, **fields)
        index.receive(Origin(pod, "m"), numbers[pod], msgspec.msgpack.encode([0.0, [event], 0]))
        numbers[pod] += 1
        if check := book.begin_check(sum(numbers.values())):
            book.end_check(check, index.table.runs(check.keys), index)
        return load(book, "a")[:2]

    store("a", [9] * size)
    book.add(claim(0, "a", prompt, length, index.find("a", 0).layout), 0, 60)
    assert store("b", prompt) == (1, length)
    assert store("a", prompt, medium="CPU") == (1, length)
    assert store("a", prompt[:400]) == (1, length)
    assert store("a", prompt) == (1, 0)
    assert not promises(book.match(prefix_keys_of(query(prompt))), book.loads)


def test_the_rows_of_pods_that_have_gone_are_used_again():
    loads = LoadTable()
    kept = loads.row_of(("busy", 0))
    loads.requests[kept] = 1
    for number in range(60_000):
        first, _ = rows = loads.rows_of([("stays", 0), (f"pod-{number // 10}", 0)])
        loads.begin_pick(rows)
    assert len(loads.requests) < 5000
    assert loads.names[kept] == ("busy", 0)
    assert loads.passed_over[first] == 60_000


def test_the_rows_of_pods_that_were_only_claimed_are_used_again():
    book = ClaimBook(2**20)
    for number in range(100_000):
        book.loads.row_of((f"pod-{number}", 0))
    assert len(book.loads.requests) < 50_000


def test_a_claim_that_is_larger_than_the_book_pushes_no_other_out():
    book = ClaimBook(2 * LEAST_BYTES)
    book.add(claim("small", "a", [1] * 32), 0, 10)
    book.add(claim("large", "a", [2] * 4096), 0, 60)
    assert (list(book.live), book.dropped) == (["small"], 1)


@pytest.mark.parametrize("seed", range(5))
def test_claims_that_are_moved_count_as_if_they_had_been_made_there(seed):
    rng, moved, made = random.Random(seed), ClaimBook(2**20), ClaimBook(2**20)
    prompts = [[rng.randrange(2) for _ in range(rng.randrange(5))] for _ in range(30)]
    prompts = [[token for token in prompt for _ in range(STEP)] for prompt in prompts]
    for number, prompt in enumerate(prompts):
        moved.add(claim(number, rng.choice(["a", "a:80"]), prompt), 0, 60)
        made.add(claim(number, "a:80", prompt), 0, 60)
    moved.move("m", ("a", 0), ("a:80", 0))
    for number, prompt in enumerate(prompts):
        assert (load(moved, "a"), load(moved, "a:80")) == ((0, 0, 0), load(made, "a:80"))
        keys = prefix_keys_of(query(prompt))
        assert promises(moved.match(keys), moved.loads) == promises(made.match(keys), made.loads)
        assert moved.end(str(number)) == made.end(str(number))
