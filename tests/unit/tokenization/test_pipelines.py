"""The alternatives that a model's folder offers, where the engines' loaders differ."""

from kvindex.tokenization.profiles import ALL, BOS_BY_FLAG, FILE_PIPELINE, NAMED_CLASS_PIPELINE, VLLM, explore
from tests.support.model_folders import BOS, bytes_with_bos, load

RULES = "Rules:\n\n1. Be brief."


def results(tokenizer, text, profiles=ALL, adds_special_tokens=True):
    return [
        (some, list(ids))
        for some, ids in explore(
            profiles, lambda choices: tokenizer.encode_text([text], choices, adds_special_tokens, None)
        )
    ]


def test_a_class_without_the_digit_splitter_is_an_alternative(smol_folder):
    by_file, by_class = results(load(smol_folder), RULES, VLLM)
    assert by_file[0] == VLLM & FILE_PIPELINE
    assert by_class[0] & NAMED_CLASS_PIPELINE == VLLM & NAMED_CLASS_PIPELINE
    assert (by_file[1][2:4], by_class[1][2:5]) == ([1116, 33], [198, 198, 33])


def test_a_text_on_which_the_pipelines_agree_is_encoded_in_one_run(smol_folder):
    assert [profiles for profiles, _ in results(load(smol_folder), "Be brief.")] == [ALL]


def test_the_bos_flag_counts_for_some_engines(tmp_path):
    tokenizer = load(bytes_with_bos(tmp_path))
    assert results(tokenizer, "a") == [(BOS_BY_FLAG, [BOS, 97]), (ALL & ~BOS_BY_FLAG, [97])]
    assert results(tokenizer, "a", adds_special_tokens=False) == [(ALL, [97])]


def test_an_operators_setting_holds_for_every_profile(tmp_path):
    folder = bytes_with_bos(tmp_path)
    assert results(load(folder, add_bos_token=True), "a") == [(ALL, [BOS, 97])]
    assert results(load(folder, add_bos_token=False), "a") == [(ALL, [97])]
