"""The engines tokenize with transformers. It runs in an environment of its own."""

import json
import random
import shutil

import pytest

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import TextRequest
from kvindex.tokenization.chat.content_format import wants_parts
from kvindex.tokenization.chat.template import SANDBOX
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.profiles import (
    BOS_BY_FLAG,
    NAMED_CLASS_PIPELINE,
    REASONING_AS_THINKING,
    VLLM,
    Choices,
)
from kvindex.tokenization.request import parse_request
from tests.support.chats import CHATS
from tests.support.generated_folders import (
    TOKENS,
    small_tokenizer,
    write_older_vocabulary,
    write_random_folder,
)
from tests.support.model_folders import load
from tests.support.prose import prose
from tests.support.recorded import SMOL
from tests.support.reference import ask_transformers, trl_templates
from tests.support.texts import VOCABULARIES, awkward_text


def assert_equal_ids(folder, reference_folder, texts):
    tokenizer = load(folder)
    cases = [{"prompt": text, "add_special_tokens": i % 2 == 0} for i, text in enumerate(texts)]
    for case, expected in zip(cases, ask_transformers("encode", reference_folder, cases), strict=True):
        assert list(tokenizer.encode(TextRequest(**case))) == expected, case


def texts_for(folder):
    rng, added = random.Random(0), [token.text for token in load(folder).encoder.added]
    return [*(prose(rng, 500) for _ in range(100)), *(awkward_text(rng, added) for _ in range(400))]


@pytest.mark.parametrize("model", [model for model in VOCABULARIES if model != SMOL])
def test_ids_are_equal(model):
    folder = find_folder(model)
    assert_equal_ids(folder, folder, texts_for(folder))


def test_where_transformers_rebuilds_the_pipeline_its_export_is_the_cure(smol_folder, tmp_path):
    """It leaves out SmolLM2's digit splitter, which shows only where whitespace runs up to a digit."""
    rng = random.Random(0)
    assert_equal_ids(smol_folder, smol_folder, [prose(rng, 500) for _ in range(100)])
    with pytest.raises(AssertionError):
        assert_equal_ids(smol_folder, smol_folder, ["Steps:\n\n1. Mix"])
    shutil.copytree(smol_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text(ask_transformers("export", smol_folder, [None])[0])
    assert_equal_ids(tmp_path, smol_folder, ["Steps:\n\n1. Mix", *texts_for(smol_folder)])


def as_the_loader_encodes(tokenizer, text):
    choices = Choices(VLLM & NAMED_CLASS_PIPELINE & ~BOS_BY_FLAG)
    return list(tokenizer.encode(TextRequest(prompt=text), choices))


def assert_read_alike(folders, texts):
    cases = [{"folder": str(folder), "texts": texts} for folder in folders]
    answers = ask_transformers("read_folder", folders[0], cases)
    for folder, (ids, special_tokens) in zip(folders, answers, strict=True):
        tokenizer = load(folder)
        assert ModelFiles(folder).special_tokens == special_tokens, folder
        assert [as_the_loader_encodes(tokenizer, text) for text in texts] == ids, folder


def test_real_models_are_read_alike_also_from_their_older_files(tmp_path):
    folders = [find_folder(model) for model in VOCABULARIES]
    for folder in list(folders):
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        if isinstance(tokenizer["model"]["vocab"], dict):
            older = shutil.copytree(folder, tmp_path / folder.name)
            (older / "tokenizer.json").unlink()
            write_older_vocabulary(older, tokenizer)
            folders.append(older)
    rng, added = random.Random(0), ["<s>", "</s>", "<mask>", "[MASK]", "<|endoftext|>", "<|im_end|>"]
    assert len(folders) == 10
    assert_read_alike(folders, ["Steps:\n\n1. Mix", *(awkward_text(rng, added) for _ in range(200))])


def test_generated_folders_give_the_same_ids_and_special_tokens(smol_folder, tmp_path):
    rng, small = random.Random(0), small_tokenizer(smol_folder)
    texts = ["Steps:\n\n1. Mix", " a ".join(TOKENS), *(awkward_text(rng, TOKENS) for _ in range(20))]
    assert_read_alike([write_random_folder(tmp_path / str(seed), small, seed) for seed in range(150)], texts)


def test_a_template_that_windows_saved_renders_the_same_text(smol_folder, tmp_path):
    shutil.copytree(smol_folder, tmp_path, dirs_exist_ok=True)
    source = "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n"
    (tmp_path / "chat_template.jinja").write_bytes(source.encode("utf-8-sig"))
    messages = [{"role": "user", "content": "a"}]
    ours = "".join(load(tmp_path).chat.render(parse_request(json.dumps({"messages": messages}).encode())))
    assert [ours] == ask_transformers("render", tmp_path, [{"conversation": messages}]) == ["\ufeffa\n"]


def as_vllm_passes_it(body, source):
    """Content and tool-call arguments are reshaped before transformers sees them."""
    case, as_parts = json.loads(json.dumps(body)), wants_parts(SANDBOX.parse(source))
    for message in case["messages"]:
        content = message["content"] or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = (
            parts if as_parts and message["role"] != "tool" else "\n".join(p["text"] for p in parts)
        )
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            call["function"] = {"arguments": json.loads(function["arguments"]), "name": function["name"]}
            call["type"] = call.pop("type")
    case |= case.pop("chat_template_kwargs", {})
    return {
        "conversation": case.pop("messages"),
        "chat_template": source,
        "add_generation_prompt": True,
        **case,
    }


def test_every_template_that_trl_ships_renders_the_same_text(smol_folder):
    chat = load(smol_folder, trust_request_chat_template=True).chat
    cases = [(path.name, path.read_text(), body) for path in trl_templates() for body in CHATS.values()]
    expected = ask_transformers(
        "render", smol_folder, [as_vllm_passes_it(body, source) for _, source, body in cases]
    )
    for (name, source, body), theirs in zip(cases, expected, strict=True):
        try:
            request = parse_request(json.dumps(body | {"chat_template": source}).encode())
            ours = "".join(chat.render(request, Choices(REASONING_AS_THINKING)))
        except InvalidTextError:
            ours = None
        assert ours == theirs, name
    assert len({name for (name, _, _), text in zip(cases, expected, strict=True) if text}) == 202
