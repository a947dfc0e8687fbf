"""The segment cache never changes an id."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.tokenization.apis.fields import ChatMessage, TextRequest
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.segments import SegmentCache, is_safe_marker
from tests.support.model_folders import amend, kimi_style, load
from tests.support.texts import VOCABULARIES, awkward_text


def cached(cache, encoder, marker, text):
    cut = random.Random(text).randrange(len(text) + 1)  # Anywhere, even inside a marker.
    return cache.encode([encoder], marker, [text[:cut], text[cut:]])[0]


@pytest.mark.parametrize("model", [*VOCABULARIES, "kimi"])
def test_real_vocabularies_cut_at_any_safe_token(model, tmp_path):
    encoder = load(kimi_style(tmp_path) if model == "kimi" else find_folder(model)).encoder
    markers = [token.text for token in encoder.added[:20] if is_safe_marker(token, encoder.added)]
    rng, cache, turns = random.Random(0), SegmentCache(50_000), [""]
    for _ in range(1500):
        marker = rng.choice([None, *markers])
        turns.append(
            awkward_text(rng, [marker or "", *(token.text for token in rng.choices(encoder.added, k=2))])
        )
        text = (marker or "").join(rng.choices(turns[-10:], k=3))
        assert cached(cache, encoder, marker, text) == encoder.encode(text), text
        assert cache.bytes <= 50_000


_FLAGS = {
    flag: st.sampled_from([False] * 3 + [True]) for flag in ("lstrip", "rstrip", "normalized", "single_word")
}


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.text("<>a ", min_size=1, max_size=3), st.fixed_dictionaries(_FLAGS), min_size=1, max_size=3
    ),
    st.sampled_from(["first", "always", "never"]),
    st.lists(st.text("<>ab ", max_size=12), min_size=8, max_size=8),
)
def test_added_tokens_that_overlap_strip_and_normalize(tmp_path_factory, tokens, prepend_scheme, texts):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_tokenizer(folder)
    amend(
        folder / "tokenizer.json",
        added_tokens=[
            {"id": 256 + i, "content": t, "special": False, **tokens[t]} for i, t in enumerate(tokens)
        ],
        pre_tokenizer={
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": prepend_scheme,
            "split": False,
        },
    )
    encoder, cache = load(folder).encoder, SegmentCache(10**6)
    for marker in [None, *(token.text for token in encoder.added if is_safe_marker(token, encoder.added))]:
        for text in [*texts, (marker or "").join(texts)]:
            assert cached(cache, encoder, marker, text) == encoder.encode(text)


def test_a_chats_next_turn_encodes_only_what_is_new(smol_folder, monkeypatch):
    tokenizer, chat = load(smol_folder), [ChatMessage("user", "first"), ChatMessage("assistant", "second")]
    tokenizer.encode(TextRequest(messages=chat))
    encoded, encode = [], tokenizer.encoder.encode
    monkeypatch.setattr(tokenizer.encoder, "encode", lambda text: encoded.append(text) or encode(text))
    tokenizer.encode(TextRequest(messages=[*chat, ChatMessage("user", "third")]))
    assert encoded == ["<|im_start|>user\nthird<|im_end|>\n"]


def test_a_marker_whose_id_other_text_also_gives_cuts_nothing_wrongly():
    encoder, cache = load(find_folder("google-bert/bert-base-uncased")).encoder, SegmentCache(10**6)
    for text in ("a \U0001f642 b[UNK]c", "a \U0001f642 b[UNK]d", "x[UNK]c"):
        assert cached(cache, encoder, "[UNK]", text) == encoder.encode(text)


def test_threads_and_vocabularies_share_one_cache(smol_folder, tmp_path):
    write_tokenizer(tmp_path)
    encoders, cache = [load(smol_folder).encoder, load(tmp_path).encoder], SegmentCache(20_000)

    def check(i):
        encoder, text = encoders[i % 2], f"text {i // 2 % 60}"
        return cached(cache, encoder, None, text) == encoder.encode(text)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(check, range(4000)))
    assert 0 < cache.bytes <= 20_000


def test_turns_of_one_length_that_end_alike_are_kept_apart(smol_folder, monkeypatch):
    encoder, cache = load(smol_folder).encoder, SegmentCache(10**6)
    texts = [start + " and so on" * 20 for start in ("one", "two", "six")]
    expected = [encoder.encode(text) for text in texts]
    assert [cached(cache, encoder, None, text) for text in texts] == expected
    monkeypatch.delattr(type(encoder), "encode")
    assert [cached(cache, encoder, None, text) for text in texts] == expected
