"""The claim book, against a plain search of every live claim."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from kvindex.indexer.routing.claims import LEAST_BYTES, STEP, Claim, ClaimBook, prefix_keys_of
from kvindex.indexer.scoring.types import Query, Target

prompts = st.lists(st.integers(0, 1), max_size=12).map(lambda ids: [n for n in ids for _ in range(STEP // 2)])


def trail(prompt):
    return prefix_keys_of(Query(Target("m", "m", None), array("I", prompt)))


@given(st.lists(st.tuples(prompts, st.integers(1, 9)), max_size=12), prompts, st.integers(0, 100))
def test_a_prompt_reaches_as_far_as_its_longest_live_claim(claims, prompt, past):
    book = ClaimBook(2**20)
    for now, (claimed, seconds) in enumerate(claims):
        book.add(Claim("a", 0, trail(claimed), 7), now, seconds)
    book.expire(len(claims))
    live = [claimed for now, (claimed, seconds) in enumerate(claims) if now + seconds > len(claims)]
    assert (len(book), bool(book.by_stream)) == (len(live), bool(live))
    for own in book.by_stream.values():
        longest = max(n for c in live for n in range(0, len(prompt) + 1, STEP) if c[:n] == prompt[:n])
        assert (own.reach(trail(prompt), past), own.prefill_tokens) == (
            max(past, longest),
            7 * len(live),
        )


def test_a_full_book_ends_its_oldest_claims():
    book = ClaimBook(3 * LEAST_BYTES)
    for n in range(5):
        book.add(Claim(f"pod-{n}", 0, b"", 0), n, 60)
    assert ([pod for pod, _ in book.by_stream], book.dropped) == (["pod-2", "pod-3", "pod-4"], 2)


def test_a_prefix_that_two_replicas_claimed_at_once_counts_as_load_only_once():
    book, prefix = ClaimBook(2**20), list(range(2048))
    for n in range(2):
        book.add(Claim("a", 0, trail(prefix + [n] * 31), 2048 + 31), 0, 60)
    assert book.by_stream["a", 0].prefill_tokens == 2048 + 2 * 31
