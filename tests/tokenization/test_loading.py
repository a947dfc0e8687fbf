"""Reading a model's files, and the pool."""

import asyncio
import json

import pytest

from app.demo.vocabulary import write_tokenizer
from tokenization import pool as pool_module
from tokenization.errors import BusyError, InvalidTextError, NoTokenizerError
from tokenization.pool import TokenizerPool
from tokenization.settings import TextSettings, TokenizerSettings

BOS, EOS, A = 256, 257, ord("a")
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


def amend(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def encode(folder, body, **settings):
    async def run():
        pool = TokenizerPool(TokenizerSettings({"m": str(folder)}, {"m": TextSettings(**settings)}))
        return list(await pool.encode("m", json.dumps(body).encode()))

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("post_processor", "flags", "override", "expected"),
    [
        (None, {}, None, [A]),
        (None, {"add_bos_token": True, "add_eos_token": True}, None, [BOS, A, EOS]),
        (ADDS_BOS, {}, None, [BOS, A]),
        (ADDS_BOS, {"add_bos_token": True}, None, [BOS, A]),
        (ADDS_BOS, {"add_bos_token": True}, False, [A]),
        (None, {"add_bos_token": False}, True, [BOS, A]),
    ],
)
def test_bos_and_eos_are_added_once(folder, post_processor, flags, override, expected):
    amend(folder / "tokenizer.json", post_processor=post_processor)
    amend(folder / "tokenizer_config.json", **SPECIALS, **flags)
    assert encode(folder, {"prompt": "a"}, add_bos_token=override) == expected
    assert encode(folder, {"prompt": ["a"], "add_special_tokens": False}, add_bos_token=override) == [A]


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
    assert (encode(folder, CHAT), encode(folder, CHAT | {"tools": []})) == (list(b"d"), list(b"t"))
    (folder / "chat_template.jinja").write_text("f")
    assert encode(folder, CHAT) == list(b"f")


def test_a_requests_own_template_is_not_run(folder):
    with pytest.raises(InvalidTextError, match="chat_template"):
        encode(folder, CHAT | {"chat_template": "x"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{}", "tokenizer.json is broken"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not JSON"),
        ("tokenizer_config.json", "[]", "JSON object"),
        ("chat_template.jinja", "{% if %}", "chat template is broken"),
    ],
)
def test_a_broken_file_is_named_with_its_model(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(NoTokenizerError, match=f"'m'.*{cause}"):
        encode(folder, {"prompt": "a"})


def test_a_full_queue_refuses_and_then_recovers(folder, monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_WAITING", 3)

    async def run():
        pool = TokenizerPool(TokenizerSettings({"m": str(folder)}))
        burst = await asyncio.gather(
            *(pool.encode("m", b'{"prompt": "a"}') for _ in range(5)), return_exceptions=True
        )
        return [isinstance(each, BusyError) for each in burst], list(
            await pool.encode("m", b'{"prompt": "a"}')
        )

    assert asyncio.run(run()) == ([False] * 3 + [True] * 2, [A])
