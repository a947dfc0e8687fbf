"""Reading a model's files, and the pool."""

import asyncio
import json

import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.errors import InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import Job
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TextSettings, TokenizerSettings
from tests.support.model_folders import BOS, EOS, amend, kimi_style, load
from tests.support.service import RunningService

A = ord("a")
SPECIALS = {"bos_token": "<|turn|>", "eos_token": {"content": "<|end|>"}}
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<|turn|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<|turn|>": {"id": "<|turn|>", "ids": [BOS], "tokens": ["<|turn|>"]}},
}
CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def encode(folder, body, **settings):
    async def run():
        tokenizers = Tokenizers(
            TokenizerSettings(sources={"m": str(folder)}, models={"m": TextSettings(**settings)})
        )
        return list((await tokenizers.encode("m", Job(json.dumps(body).encode()))).ids)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("post_processor", "flags", "override", "expected"),
    [
        (None, {}, None, [A]),
        (None, {"add_bos_token": True, "add_eos_token": True}, None, [BOS, A, EOS]),
        (ADDS_BOS, {}, None, [BOS, A]),
        (ADDS_BOS, {"add_bos_token": True}, None, [BOS, A]),
        (ADDS_BOS, {"add_bos_token": True}, False, [A]),
        (ADDS_BOS, {"add_bos_token": False}, None, [BOS, A]),
        (None, {"add_bos_token": False}, True, [BOS, A]),
    ],
)
def test_bos_and_eos_are_added_once(folder, post_processor, flags, override, expected):
    amend(folder / "tokenizer.json", post_processor=post_processor)
    amend(folder / "tokenizer_config.json", **SPECIALS, **flags)
    assert encode(folder, {"prompt": "a"}, add_bos_token=override) == expected
    assert encode(folder, {"prompt": ["a"], "add_special_tokens": False}, add_bos_token=override) == [A]


def test_eos_has_an_override_too(folder):
    amend(folder / "tokenizer_config.json", **SPECIALS, add_eos_token=True)
    assert encode(folder, {"prompt": "a"}, add_eos_token=False) == [A]


def test_special_tokens_are_plain_text_if_the_config_splits_them(folder):
    amend(folder / "tokenizer_config.json", split_special_tokens=True)
    assert encode(folder, CHAT) == list(b"<|turn|>user: a<|end|><|turn|>assistant: ")


def test_a_long_text_is_never_tokenized_with_other_files_than_a_short_one(folder):
    with RunningService(f"--tokenizer=m={folder}") as service:
        assert service.score(prompt="a")["prompt_tokens"] == 1
        amend(folder / "tokenizer_config.json", **SPECIALS, add_bos_token=True)
        response = service.http.post("/v1/score", json={"prompt": "a " * 2**20})
        assert response.status_code == 503
        assert "have changed" in response.text


def test_a_files_own_truncation_is_not_applied(folder):
    amend(
        folder / "tokenizer.json",
        truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    )
    assert encode(folder, {"prompt": "aaaa"}) == [A] * 4


def test_templates_are_found_wherever_models_keep_them(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InvalidTextError, match="no chat template"):
        encode(folder, CHAT)
    amend(folder / "chat_template.json", chat_template="j")
    assert encode(folder, CHAT) == list(b"j")
    named = [{"name": "default", "template": "d"}, {"name": "tool_use", "template": "t"}]
    amend(folder / "tokenizer_config.json", chat_template=named)
    assert (encode(folder, CHAT), encode(folder, CHAT | {"tools": [{"function": {"name": "f"}}]})) == (
        list(b"j"),
        list(b"t"),
    )
    (folder / "chat_template.json").unlink()
    assert encode(folder, CHAT) == list(b"d")
    (folder / "chat_template.jinja").write_text("f")
    assert encode(folder, CHAT) == list(b"f")


def test_a_requests_own_template_is_run_only_if_the_model_trusts_it(folder):
    assert encode(folder, CHAT | {"chat_template": "x"}, trust_request_chat_template=True) == list(b"x")
    with pytest.raises(InvalidTextError, match="chat_template"):
        encode(folder, CHAT | {"chat_template": "x"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{}", "tokenizer.json is broken"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not JSON"),
        ("tokenizer_config.json", "[]", "JSON object"),
    ],
)
def test_a_broken_file_is_named_with_its_model(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(NoTokenizerError, match=f"{cause}.*'m'"):
        encode(folder, {"prompt": "a"})


def test_tokens_that_only_the_config_lists_are_added(folder):
    amend(
        folder / "tokenizer_config.json",
        added_tokens_decoder={"258": {"content": "<think>", "special": False}},
    )
    amend(folder / "tokenizer_config.json", additional_special_tokens=["<x>"])
    assert encode(folder, {"prompt": "<think>a<x>"}) == [258, A, 259]


@pytest.mark.parametrize(
    ("name", "content", "chat_format"),
    [
        ("config.json", {"model_type": "gpt_oss"}, "Harmony"),
        ("tekken.json", {}, "Mistral"),
        ("config.json", {"architectures": ["DeepseekV32ForCausalLM"]}, "DeepseekV32"),
    ],
)
def test_a_chat_that_the_engine_renders_with_code_is_refused(folder, name, content, chat_format):
    amend(folder / name, **content)
    (folder / "consolidated.safetensors").touch()
    with pytest.raises(InvalidTextError, match=f"{chat_format}.*--tokenizer-url"):
        encode(folder, CHAT)
    assert (encode(folder, {"prompt": "a"}), encode(folder, CHAT, chat_template="t")) == ([A], list(b"t"))


def test_a_models_code_is_read_for_its_pattern_and_never_run(tmp_path):
    code = kimi_style(tmp_path) / "tokenization_kimi.py"
    own_class = (
        'class T:\n    pat_str = "|".join([r"\\d+", r"\\D"])\n    def apply_chat_template(self): ...\n'
    )
    code.write_text(code.read_text() + own_class)
    assert encode(tmp_path, {"prompt": "1234he"}) == [263, *b"he"]
    with pytest.raises(InvalidTextError, match=r"tools.*--tokenizer-url"):
        encode(tmp_path, CHAT | {"tools": [{"function": {"name": "f"}}]})
    assert not (tmp_path / "ran").exists()


def test_tiktoken_cuts_long_texts_and_runs_where_the_models_class_does(tmp_path):
    def lengths(*parts):
        return [len(text) for (text,) in load(kimi_style(tmp_path)).encoder.chunks(parts)]

    assert lengths("a ", "b" * 60_000, " " * 25_000, "c") == [25_002, 25_000, 35_001]
    assert lengths("a " * 200_001) == [400_000, 2]


def test_the_fingerprint_follows_whatever_decides_the_ids(folder):
    amend(folder / "tokenizer_config.json", **SPECIALS)
    prints = [
        load(folder, **settings).fingerprint
        for settings in ({}, {}, {"add_bos_token": True}, {"chat_template": "t"})
    ]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("config.json", {"model_type": "gpt_oss"}),
        ("tekken.json", {}),
        ("special_tokens_map.json", {"eos_token": "<|turn|>"}),
    ],
)
def test_the_fingerprint_follows_what_only_some_engines_read(folder, name, fields):
    amend(folder / "tokenizer_config.json", **SPECIALS)
    before = load(folder).fingerprint
    amend(folder / name, **fields)
    assert load(folder).fingerprint != before


def test_a_hub_id_may_have_a_revision(smol_folder):
    assert find_folder("HuggingFaceTB/SmolLM2-135M-Instruct@main") == smol_folder


def test_a_hub_id_may_have_a_subfolder(tmp_path):
    """The hub client reads this from its cache, laid out as it would have left it."""
    repository, commit = tmp_path / "models--org--name", "a" * 40
    (subfolder := repository / "snapshots" / commit / "text" / "tokenizer").mkdir(parents=True)
    write_tokenizer(subfolder)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    environment = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with RunningService("--tokenizer=m=org/name/text/tokenizer@v2", environment=environment) as service:
        assert service.score(prompt="a", return_token_ids=True)["token_ids"] == [A]


def test_a_model_loads_once_and_the_least_recently_used_is_dropped(folder, caplog):
    caplog.set_level("INFO")

    async def run():
        tokenizers = Tokenizers(TokenizerSettings(sources=dict.fromkeys("abc", str(folder)), max_loaded=2))
        for model in "abacab":
            await asyncio.gather(*(tokenizers.encode(model, Job(b'{"prompt": "a"}')) for _ in range(20)))

    asyncio.run(run())
    assert [caplog.text.count(f"loaded the tokenizer of '{model}'") for model in "abc"] == [1, 2, 1]
