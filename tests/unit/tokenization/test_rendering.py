"""From a body to the ids of each profile."""

import json
import re

import pytest

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.backend import Api, Job
from kvindex.tokenization.profiles import ALL, REASONING_AS_THINKING, SGLANG, VLLM
from kvindex.tokenization.rendering import render
from tests.support.agent_requests import AgentRequests
from tests.support.engine_prompts import ENGINES, TEMPLATES, differences, recorded_answers, write_model
from tests.support.model_folders import BOS, amend, load

USER = {"role": "user", "content": "hi"}
CONTENTS = "{% for m in messages %}{{ m.content }};{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path)


def encode(tokenizer, body, api=None, profiles=ALL):
    return render(tokenizer, Job(json.dumps(body).encode(), api, profiles))


def texts(encoded):
    return {
        each.profiles: [bytes(ids.tolist()).decode() for ids in each.prompts] for each in encoded.renderings
    }


def with_templates(folder, **templates):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    amend(folder / "tokenizer_config.json", chat_template=listed)
    return load(folder)


@pytest.mark.parametrize("engine", ENGINES)
def test_generated_requests_get_the_prompts_that_the_engines_code_made(folder, engine):
    counts, faults = differences(engine, folder, recorded_answers(engine))
    assert faults == []
    assert counts["same"] > 0.7 * counts.total()


def test_engines_that_agree_share_a_rendering(folder):
    tokenizer = load(folder, chat_template=CONTENTS)
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert texts(encode(tokenizer, {"messages": [USER]})) == {ALL: ["hi;"]}
    assert texts(encode(tokenizer, {"prompt": ["a", "b"]})) == {ALL: ["a", "b"]}
    assert texts(encode(tokenizer, {"messages": [USER | {"content": parts}]})) == {
        VLLM: ["a\nb;"],
        SGLANG: ["a b;"],
    }


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_profile_gets_the_same_ids_alone_as_among_the_others(folder, template):
    tokenizer, checked = load(folder, chat_template=TEMPLATES[template]), 0
    bits = [1 << bit for bit in range(0, ALL.bit_length(), 5)]
    for api, body in AgentRequests(template, oddness=0.1).some(40):
        try:
            together = encode(tokenizer, body, api)
        except InvalidTextError:
            continue
        for bit in bits:
            try:
                alone = [encode(tokenizer, body, api, bit).renderings[0].prompts]
            except InvalidTextError:
                alone = []
            assert [each.prompts for each in together.renderings if each.profiles & bit] == alone
            checked += len(alone)
    assert checked > 200


def _slots(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from _slots(inner)


@pytest.mark.parametrize("profiles", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_a_value_of_any_shape_is_rendered_or_refused_by_name(folder, profiles):
    tokenizer, refusals = load(folder, chat_template=TEMPLATES["parts"]), []
    shapes = (None, 1, "", [], {}, [None], [[]], [{}], {"type": []}, [{"type": {}}], True)
    for number, (api, body) in enumerate(AgentRequests("shapes", oddness=0.2).some(60)):
        for index, (owner, key) in enumerate([*_slots(body)]):
            kept, owner[key] = owner[key], shapes[(number + index) % len(shapes)]
            try:
                encode(tokenizer, body, api if index % 2 else None, profiles)
            except InvalidTextError as error:
                refusals.append(str(error))
            owner[key] = kept
    assert len(refusals) > 1000
    assert [text for text in refusals if not re.match(r"[a-z_]+[\w.\[\]]*: ", text)] == []


def test_a_broken_template_fails_only_the_requests_that_use_it(folder):
    tokenizer = with_templates(folder, default=CONTENTS, tool_use="{% if %}")
    assert texts(encode(tokenizer, {"prompt": "a"})) == {ALL: ["a"]}
    assert texts(encode(tokenizer, {"messages": [USER]})) == {ALL: ["hi;"]}
    assert texts(encode(tokenizer, {"messages": [USER], "system": "a"}, Api.MESSAGES)) == {ALL: ["a;hi;"]}
    assert texts(encode(tokenizer, {"messages": [USER], "tools": TOOLS}, profiles=SGLANG)) == {
        SGLANG: ["hi;"]
    }
    with pytest.raises(InvalidTextError, match="tool_use chat template is broken"):
        encode(tokenizer, {"messages": [USER], "tools": TOOLS})


@pytest.mark.parametrize(
    ("source", "merges"),
    [
        (CONTENTS, False),
        (TEMPLATES["system first"], True),
        ("{{ strftime_now('%Y') }}" + CONTENTS, True),
        ("{{ bos_token + 'a' }}" + CONTENTS, True),
    ],
)
def test_vllm_merges_system_messages_if_its_bare_trial_fails(folder, source, merges):
    assert load(folder, chat_template=source).chat.traits.vllm_merges_system is merges


@pytest.mark.parametrize(
    ("source", "effort"),
    [
        ("{{ enable_thinking }}", "none"),
        ("{{ 'a' if reasoning_effort == 'low' else 'b' }}", "low"),
        ("{{ raise_exception('no') if reasoning_effort == 'none' else reasoning_effort }}", "low"),
    ],
)
def test_disabled_thinking_is_effort_none_if_the_template_tells_that_apart(folder, source, effort):
    assert load(folder, chat_template=source).chat.traits.disabled_effort == effort


def test_a_call_is_printed_with_the_key_order_of_its_route(folder):
    tokenizer = load(folder, chat_template="{{ messages[0].tool_calls[0].function | tojson }}")
    function = {"name": "f", "arguments": "{}"}
    chat = {"messages": [{"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}, USER]}
    name_first = ['{"name": "f", "arguments": {}}']
    assert texts(encode(tokenizer, chat)) == {VLLM: ['{"arguments": {}, "name": "f"}'], SGLANG: name_first}
    item = {"type": "function_call", "call_id": "c", **function}
    assert texts(encode(tokenizer, {"input": [item, USER]})) == {ALL: name_first}


IMAGE = {"type": "image", "source": {"type": "url", "url": "u"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "u"}


@pytest.mark.parametrize("profiles", [VLLM, SGLANG], ids=["vllm", "sglang"])
@pytest.mark.parametrize(
    ("body", "place"),
    [
        ({"messages": [USER, USER | {"content": [{"type": "audio_url"}]}]}, "messages[1].content[0]"),
        ({"system": "a", "messages": [USER | {"content": [IMAGE]}]}, "messages[0].content[0]"),
        (
            {"messages": [USER | {"content": [{"type": "tool_result", "content": [IMAGE]}]}]},
            "messages[0].content[0].content[0]",
        ),
        ({"instructions": "a", "input": [USER | {"content": [INPUT_IMAGE]}]}, "input[0].content[0]"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": [INPUT_IMAGE]}]},
            "input[0].output[0]",
        ),
    ],
)
def test_media_need_the_engine(folder, body, place, profiles):
    with pytest.raises(EngineNeededError, match=f"^{re.escape(place)}: "):
        encode(load(folder), body, profiles=profiles & ~ENGINES["sglang 0.5"])


def test_a_suffix_on_deepseek_v4_needs_the_engine(folder):
    amend(folder / "config.json", architectures=["DeepseekV4ForCausalLM"])
    assert texts(encode(load(folder), {"prompt": "a"})) == {ALL: ["a"]}
    with pytest.raises(EngineNeededError, match=r"^suffix: "):
        encode(load(folder), {"prompt": "a", "suffix": "b"})


@pytest.mark.parametrize(
    "body", [{"messages": [USER]}, {"input": [USER]}, {"messages": [USER], "system": "a"}]
)
def test_a_format_in_code_needs_the_engine(folder, body):
    amend(folder / "config.json", model_type="gpt_oss")
    with pytest.raises(EngineNeededError, match="Harmony"):
        encode(load(folder), body)


def test_a_format_that_only_another_possible_engine_has_in_code_is_a_doubt(folder):
    amend(folder / "config.json", architectures=["Ernie5_5ForCausalLM"])
    assert "Ernie5_5" in encode(load(folder), {"messages": [USER]}).doubt
    assert encode(load(folder), {"messages": [USER]}, profiles=VLLM).doubt is None


def test_an_effort_that_sglang_may_rewrite_is_left_to_it_if_the_template_refuses(folder):
    source = "{# [THINK] #}{{ raise_exception('unknown') if reasoning_effort == 'max' }}"
    with pytest.raises(EngineNeededError, match="reasoning_effort: SGLang may rewrite"):
        encode(
            load(folder, chat_template=source), {"messages": [USER], "reasoning_effort": "max"}, None, SGLANG
        )


@pytest.mark.parametrize(("model_type", "start"), [("lfm2_vl", [BOS]), ("gemma3", [])])
def test_sglang_adds_bos_to_the_chats_of_a_model_that_it_serves_with_media(folder, model_type, start):
    amend(folder / "config.json", model_type=model_type, vision_config={"hidden_size": 8})
    tokenizer = load(folder, chat_template=CONTENTS, add_bos_token=True)
    assert encode(tokenizer, {"messages": [USER]}, profiles=SGLANG).ids.tolist() == [*start, *b"hi;"]
    assert encode(tokenizer, {"messages": [USER]}, profiles=VLLM).ids.tolist() == [*b"hi;"]


def test_newer_transformers_gives_reasoning_as_thinking_too(folder):
    tokenizer = load(folder, chat_template="<{{ messages[0].thinking }}>")
    body = {"messages": [{"role": "assistant", "content": "a", "reasoning_content": "so"}, USER]}
    assert texts(encode(tokenizer, body)) == {
        ALL & ~REASONING_AS_THINKING: ["<>"],
        REASONING_AS_THINKING: ["<so>"],
    }
