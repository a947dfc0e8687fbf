"""Long texts, which are encoded a window at a time. The windows are made small, so that seams are many."""

import json
import random
from itertools import product

import pytest

from kvindex.errors import TooManyTokensError
from kvindex.tokenization import windows
from kvindex.tokenization.classes import in_sequence, split_on
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.profiles import Choices
from tests.support.generated_folders import small_tokenizer, write_random_folder
from tests.support.model_folders import kimi_style, load
from tests.support.prose import prose
from tests.support.texts import PIECES, VOCABULARIES

BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?(?:[\p{Lu}\p{Lo}]*[\p{Ll}\p{Lo}]+|[\p{Lu}\p{Lo}]+[\p{Ll}\p{Lo}]*)"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RUNS = [*PIECES, "a", "A", "0", "1", "123", "=", "/", "\x01", "\x04", "\n ", "ab", "\u0663"]


class Metered:
    """An encoder that notes the length of each text."""

    def __init__(self, encoder):
        self.encoder, self.is_bpe, self.lengths = encoder, encoder.is_bpe, []

    def encode(self, text):
        self.lengths.append(len(text))
        return self.encoder.encode(text)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for name, value in {"WHOLE_CHARS": 8192, "WINDOW_CHARS": 4096, "OVERLAP_CHARS": 1536}.items():
        monkeypatch.setattr(windows, name, value)


@pytest.fixture(scope="module")
def smol(smol_folder):
    return load(smol_folder).encoder


def assert_same_ids(tokenizer, rng, count):
    for _, encoder in tokenizer.encoders:
        pieces = [*RUNS, *(token.text for token in encoder.added[:5])]
        for _ in range(count):
            parts = [
                rng.choice(pieces) * rng.randrange(3000, 9000)
                if rng.random() < 0.5
                else "".join(rng.choices(pieces, k=rng.choice([1, 2, 3, 2000])))
                for _ in range(6)
            ]
            whole = encoder.encode(text := "".join(parts))
            assert windows.encode_within(encoder, text, len(whole)) == whole


@pytest.mark.parametrize("name", VOCABULARIES)
def test_windows_give_the_ids_of_the_whole_text(name):
    assert_same_ids(load(find_folder(name)), random.Random(name), 4)


@pytest.fixture(scope="module")
def by_case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    tokenizer = json.loads((find_folder("openai-community/gpt2") / "tokenizer.json").read_text())
    in_bytes = tokenizer["pre_tokenizer"] | {"use_regex": False}
    tokenizer["pre_tokenizer"] = in_sequence(split_on(BY_CASE), in_bytes)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return load(folder)


@pytest.mark.parametrize("seed", range(5))
def test_they_do_so_where_digits_go_in_threes_and_case_splits_words(seed, by_case):
    assert_same_ids(by_case, random.Random(seed), 40)


@pytest.mark.parametrize("run", ["/", "\n", " ", "/\n", "0", "A"])
def test_they_do_so_where_one_end_of_a_run_decides_the_other(run, by_case):
    encoder = by_case.encoder
    for start, extra, end in product(["a", ".", ".\n", "a\n", "\n/"], range(3), ["-", "\n", " \n", "a"]):
        text = start + run * (10_000 + extra) + end
        assert windows.encode_within(encoder, text, len(text)) == encoder.encode(text)


@pytest.mark.parametrize("seed", range(20))
def test_they_do_so_behind_any_pipeline(seed, smol_folder, tmp_path):
    write_random_folder(tmp_path / "m", small_tokenizer(smol_folder), seed)
    assert_same_ids(load(tmp_path / "m"), random.Random(seed), 10)


@pytest.mark.parametrize(
    "piece", ["1", "a", "\x01", " ", "\n", "重", prose(random.Random(1), 999)], ids=range(7)
)
def test_a_text_that_fits_is_never_encoded_whole(smol, piece):
    text, metered = piece * (100_000 // len(piece)), Metered(smol)
    assert windows.encode_within(metered, text, 10**6) == smol.encode(text)
    assert max(metered.lengths) < 6000


@pytest.mark.parametrize("name", [VOCABULARIES[0], *VOCABULARIES[-2:]])
@pytest.mark.parametrize("piece", ["1 ", "!", "a word "])
def test_a_text_is_refused_soon_after_it_passes_the_limit(name, piece):
    metered = Metered(load(find_folder(name)).encoder)
    with pytest.raises(TooManyTokensError):
        windows.encode_within(metered, piece * 10**6, 2000)
    assert sum(metered.lengths) < 100_000


def test_tiktoken_stops_between_its_chunks(tmp_path):
    with pytest.raises(TooManyTokensError):
        load(kimi_style(tmp_path)).encode_text(["x " * 500_000], Choices(), False, None, 1000)
