"""How a body's kind is told, and when that leaves a doubt."""

import json

import pytest

from kvindex.errors import InvalidTextError
from kvindex.tokenization.backend import Api, Job
from kvindex.tokenization.profiles import ALL, SGLANG, VLLM
from kvindex.tokenization.rendering import render
from kvindex.tokenization.request import parse_request
from tests.support.agent_requests import BILLING, AgentRequests
from tests.support.engine_prompts import TEMPLATES, write_model
from tests.support.model_folders import amend, load

USER = {"role": "user", "content": "hi"}
SHORT = {"messages": [USER], "max_tokens": 8}
TEXTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("model")), chat_template=TEMPLATES["strings"])


def encode(tokenizer, body, api=None, profiles=ALL):
    return render(tokenizer, Job(json.dumps(body).encode(), api, profiles))


def before_user(role, content, **fields):
    return {"messages": [{"role": role, "content": content, **fields}, USER], "max_tokens": 8}


@pytest.mark.parametrize(
    ("body", "api"),
    [
        ({"prompt": "hi"}, Api.COMPLETIONS),
        ({"input": "hi"}, Api.RESPONSES),
        ({"input": [USER]}, Api.RESPONSES),
        ({"input": "hi", "instructions": "a"}, Api.RESPONSES),
        ({"input": ["a", "b"]}, Api.EMBEDDINGS),
        ({"input": "hi", "encoding_format": "float"}, Api.EMBEDDINGS),
        ({"input": "hi", "dimensions": 8}, Api.EMBEDDINGS),
        ({"messages": [USER], "encoding_format": "float"}, Api.EMBEDDINGS),
        (SHORT | {"system": "a"}, Api.MESSAGES),
        (SHORT | {"stop_sequences": ["a"]}, Api.MESSAGES),
        (SHORT | {"output_config": {"effort": "low"}}, Api.MESSAGES),
        (SHORT | {"thinking": {"type": "adaptive"}}, Api.MESSAGES),
        (SHORT | {"tools": [{"name": "f", "input_schema": {}}]}, Api.MESSAGES),
        (SHORT | {"tool_choice": {"type": "auto"}}, Api.MESSAGES),
        (before_user("assistant", [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]), Api.MESSAGES),
        (before_user("user", [{"type": "tool_result", "tool_use_id": "1"}]), Api.MESSAGES),
        (before_user("assistant", [{"type": "redacted_thinking", "data": "x"}]), Api.MESSAGES),
        (before_user("user", [{"type": "image", "source": {"type": "url", "url": "u"}}]), Api.MESSAGES),
        (before_user("tool", "1"), Api.CHAT),
        (before_user("developer", "a"), Api.CHAT),
        (before_user("assistant", None), Api.CHAT),
        (before_user("assistant", "", tool_calls=[{"id": "1", "function": {"name": "f"}}]), Api.CHAT),
        (before_user("user", [{"type": "image_url", "image_url": {"url": "u"}}]), Api.CHAT),
        (SHORT | {"tools": [{"type": "function", "function": {"name": "f"}}]}, Api.CHAT),
        (SHORT | {"reasoning_effort": "low"}, Api.CHAT),
        (SHORT | {"response_format": {"type": "text"}}, Api.CHAT),
        (SHORT | {"max_completion_tokens": 8}, Api.CHAT),
        (SHORT, Api.CHAT),
    ],
)
def test_the_fields_tell_the_kind(body, api):
    assert parse_request(json.dumps(body).encode()).api is api


AMBIGUOUS = {
    "a thinking block": before_user("assistant", [{"type": "thinking", "thinking": "so"}]),
    "a signed one": before_user("assistant", [{"type": "thinking", "thinking": "so", "signature": "s"}]),
    "a system message in parts": before_user("system", TEXTS),
    "a billing header": before_user("system", f"{BILLING}\nBe brief."),
    "a top-level system": SHORT | {"system": "Be brief."},
    "disabled thinking": SHORT | {"thinking": {"type": "disabled"}},
    "an effort": SHORT | {"reasoning_effort": "low"},
    "an effort in output_config": SHORT | {"output_config": {"effort": "low"}},
    "an empty part": before_user("user", [{"type": "text", "text": ""}]),
    "a bare input": {"input": "hi"},
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_body_with_other_ids_as_another_kind_is_in_doubt_until_it_is_named(tokenizer, name):
    guessed = encode(tokenizer, AMBIGUOUS[name], profiles=VLLM)
    named = encode(tokenizer, AMBIGUOUS[name], guessed.api, VLLM)
    assert "?api=" in guessed.doubt
    assert named.doubt is None
    assert named.renderings == guessed.renderings


@pytest.mark.parametrize(
    "body",
    [
        SHORT,
        before_user("system", "Be brief."),
        before_user("user", TEXTS),
        before_user("system", TEXTS[:1]),
        SHORT | {"stop_sequences": ["a"]},
        SHORT | {"thinking": {"type": "adaptive"}},
        {"messages": before_user("system", TEXTS)["messages"]},
        before_user("system", TEXTS) | {"stream_options": {}},
        SHORT | {"system": "Be brief.", "tools": [{"name": "f", "input_schema": {}}]},
    ],
)
def test_a_body_with_one_reading_is_not_in_doubt(tokenizer, body):
    assert encode(tokenizer, body, profiles=VLLM).doubt is None


def test_a_field_that_the_template_ignores_leaves_no_doubt(tmp_path):
    tokenizer = load(write_model(tmp_path), chat_template="{{ messages[0].content }}")
    assert encode(tokenizer, SHORT | {"reasoning_effort": "low"}).doubt is None


def test_a_bare_input_is_for_embeddings_if_the_model_has_no_template(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").unlink(missing_ok=True)
    amend(tmp_path / "tokenizer_config.json", chat_template=None)
    encoded = encode(load(tmp_path), {"input": "hi"})
    assert (encoded.api, encoded.doubt) == (Api.EMBEDDINGS, None)


@pytest.mark.parametrize("profiles", [VLLM, SGLANG], ids=["vllm", "sglang"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_guess_is_never_wrong_without_a_doubt(tmp_path, template, profiles):
    tokenizer, checked = load(write_model(tmp_path), chat_template=TEMPLATES[template]), 0
    for api, body in AgentRequests(template, oddness=0.15).some(300):
        if api is Api.MESSAGES:  # SGLang's route has no such field, so there it marks a chat.
            body.pop("chat_template_kwargs", None)
        try:
            named = encode(tokenizer, body, api, profiles)
        except InvalidTextError:
            continue
        guessed = encode(tokenizer, body, None, profiles)
        checked += not guessed.doubt
        assert guessed.doubt or guessed.renderings == named.renderings, body
    assert checked > 100
