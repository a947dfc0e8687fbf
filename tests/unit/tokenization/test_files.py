"""Which of a folder's files count, for each engine."""

import json
import shutil

import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.errors import EngineNeededError, InvalidTextError, NoTokenizerError
from kvindex.tokenization.apis.fields import TextRequest
from kvindex.tokenization.profiles import SGLANG, VLLM, Choices
from kvindex.tokenization.request import parse_request
from tests.support.generated_folders import small_tokenizer, write_older_vocabulary
from tests.support.model_folders import amend, load

CHAT = {"messages": [{"role": "user", "content": "a"}]}
WITH_TOOLS = CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}
NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
LLAMA = '{"tokenizer_class": "LlamaTokenizer"}'
FILES = {
    "text": ("config.json", {"model_type": "llama"}),
    "vision": ("config.json", {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model"}}),
    "jinja": ("chat_template.jinja", "jinja"),
    "json": ("chat_template.json", {"chat_template": "json"}),
    "config": ("tokenizer_config.json", {"chat_template": "config"}),
    "named": ("tokenizer_config.json", {"chat_template": NAMED}),
    "additional": ("additional_chat_templates/tool_use.jinja", "additional"),
    "processor": ("processor_config.json", {"chat_template": "processor"}),
}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def rendered(folder, body=CHAT, engine=VLLM):
    return "".join(load(folder).chat.render(parse_request(json.dumps(body).encode()), Choices(engine)))


@pytest.mark.parametrize(
    ("files", "vllm", "vllm_with_tools", "sglang"),
    [
        ("text jinja config", "jinja", "jinja", "jinja"),
        ("text jinja json", "jinja", "jinja", "jinja"),
        ("text json config", "config", "config", "config"),
        ("text named", "config", "tools", "tools"),
        ("text jinja named", "jinja", "jinja", "jinja"),
        ("text jinja additional", "jinja", "additional", "jinja"),
        ("vision jinja json", "json", "jinja", "json"),
        ("vision json named", "json", "tools", "json"),
        ("vision jinja json processor", "processor", "jinja", "processor"),
        ("vision jinja additional", "jinja", "additional", "additional"),
    ],
)
def test_the_template_is_the_one_that_the_engine_takes(folder, files, vllm, vllm_with_tools, sglang):
    (folder / "chat_template.jinja").unlink()
    for name, content in map(FILES.get, files.split()):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert (rendered(folder), rendered(folder, WITH_TOOLS)) == (vllm, vllm_with_tools)
    assert rendered(folder, CHAT, SGLANG) == rendered(folder, WITH_TOOLS, SGLANG) == sglang


def test_a_broken_template_fails_only_the_requests_that_need_it(folder):
    (folder / "chat_template.jinja").write_text("sound")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{% if")
    assert rendered(folder) == "sound"
    with pytest.raises(InvalidTextError, match="tool_use chat template is broken"):
        rendered(folder, WITH_TOOLS)


@pytest.mark.parametrize(
    ("name", "fields", "refusing"),
    [
        ("tekken.json", {}, SGLANG),
        ("config.json", {"model_type": "internvl_chat"}, SGLANG),
        ("config.json", {"architectures": ["Qwen4MoeForConditionalGeneration"]}, VLLM),
        ("config.json", {"architectures": ["ErgoForCausalLM"]}, VLLM | SGLANG),
        ("config.json", {"architectures": ["InklingForConditionalGeneration"]}, VLLM | SGLANG),
    ],
)
@pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_each_engine_has_its_own_formats_in_code(folder, name, fields, refusing, engine):
    (folder / "chat_template.jinja").write_text("template")
    amend(folder / name, **fields)
    if engine & refusing:
        with pytest.raises(EngineNeededError, match="--engine"):
            rendered(folder, CHAT, engine)
    else:
        assert rendered(folder, CHAT, engine) == "template"


def test_templates_get_the_special_tokens_of_every_file(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }} {{ eos_token }} {{ image_token }}")
    amend(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", eos_token="<|turn|>")
    amend(folder / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    amend(folder / "special_tokens_map.json", eos_token={"content": "<|end|>"})
    assert rendered(folder) == "<|endoftext|> <|end|> <image>"
    amend(folder / "tokenizer_config.json", added_tokens_decoder={})
    assert rendered(folder) == "<|endoftext|> <|turn|> <image>"


@pytest.mark.parametrize("is_older", [False, True])
def test_files_that_windows_saved_give_the_same_ids(smol_folder, tmp_path, is_older):
    plain, tokenizer = tmp_path / "plain", small_tokenizer(smol_folder)
    plain.mkdir()
    if is_older:
        write_older_vocabulary(plain, tokenizer)
    else:
        (plain / "tokenizer.json").write_text(json.dumps(tokenizer, indent=1))
    amend(plain / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    amend(plain / "added_tokens.json", **{"<tool>": 2752})
    saved = shutil.copytree(plain, tmp_path / "saved")
    for path in saved.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    request = TextRequest(prompt="<tool> in the")
    assert list(load(saved).encode(request)) == list(load(plain).encode(request)) == [2752, 281, 260]


def sentencepiece_model(*pieces):
    """The bytes of a model with these short texts and their kinds."""
    messages = [bytes([0x0A, len(text.encode()), *text.encode(), 0x18, kind]) for text, kind in pieces]
    return b"".join(bytes([0x0A, len(message), *message]) for message in messages)


def test_a_llama_folder_may_have_only_its_sentencepiece_model(tmp_path):
    """The ids are those of transformers 5.19."""
    normal = [(text, 1) for text in ("bc", "ab", "\u2581a", "\u2581", "a", "b", "c")]
    whole = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<tool>", 4)]
    single_bytes = [(f"<0x{byte:02X}>", 6) for byte in range(256)]
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(*whole, *normal, *single_bytes))
    amend(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    ids = load(tmp_path).encode(TextRequest(prompt="abc ab<tool>a!</s>"))
    assert list(ids) == [1, 6, 4, 7, 5, 3, 8, 11 + ord("!"), 2]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.model": "version 1", "tokenizer_config.json": LLAMA}, "is not a SentencePiece model"),
        ({"vocab.json": "{}", "merges.txt": "a b \n \nc"}, "merges.txt: line 3 is not two tokens"),
        ({"tokenizer.model": ""}, "only tokenizer.model.*save_pretrained"),
        ({"vocab.json": "{}"}, "no vocab.json with merges.txt"),
        ({"vocab.json": "{}", "merges.txt": ""}, "does not say how to split"),
        ({"added_tokens.json": '{"<a>": "1"}'}, "added_tokens.json must give each token's id"),
        ({"tokenizer_config.json": '{"added_tokens_decoder": []}'}, "added_tokens_decoder must map"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(NoTokenizerError, match=cause):
        load(tmp_path)
