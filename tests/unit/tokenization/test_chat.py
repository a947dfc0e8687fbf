"""What a template is given, as vLLM gives it."""

import json

import pytest

from kvindex.errors import InvalidTextError
from kvindex.tokenization.chat.template import ChatTemplate
from kvindex.tokenization.profiles import Choices
from kvindex.tokenization.request import parse_request

AS_STRINGS = "{{ messages | tojson }}"
AS_PARTS = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}{{ messages | tojson }}"
MACRO = "{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}"
USER = {"role": "user", "content": "hi"}


def render(source, *messages, **fields):
    request = parse_request(json.dumps({"messages": messages or [USER], **fields}).encode())
    return "".join(ChatTemplate(source, {"bos_token": "<s>"}).render(request, Choices()).parts)


def given(source, *messages):
    return json.loads(render(source, *messages))


def loops(outer, inner):
    return f"{{% for m in {outer} %}}{{% for p in {inner} %}}{{% endfor %}}{{% endfor %}}"


def text(content):
    return {"type": "text", "text": content}


def test_content_is_joined_or_wrapped_to_suit_the_template():
    messages = [
        {"role": "user", "content": [text("a"), "b", {"type": "input_text", "text": "c"}]},
        {"role": "assistant", "content": None},
        {"role": "tool", "content": [text("d"), text("e")]},
        USER,
    ]
    assert [m["content"] for m in given(AS_STRINGS, *messages)] == ["a\nb\nc", "", "d\ne", "hi"]
    assert [m["content"] for m in given(AS_PARTS, *messages)] == [
        [*map(text, "abc")],
        [],
        "d\ne",
        [text("hi")],
    ]


@pytest.mark.parametrize(
    ("source", "as_parts"),
    [
        ("{% for m in messages %}{{ m['content'] }}{% endfor %}", False),
        ("{% set rest = messages[1:] %}" + loops("rest", "m['content'] | list"), True),
        (MACRO + "{% for m in messages %}{{ f(m.content) }}{% endfor %}", True),
        (MACRO + "{{ f([]) }}", False),
    ],
)
def test_the_content_format_is_read_from_the_template(source, as_parts):
    assert render(source + "|{{ messages[0].content is string }}").endswith(f"|{not as_parts}")


def test_developer_becomes_system_unless_the_template_knows_it():
    messages = [{"role": "system", "content": "a"}, USER, {"role": "developer", "content": "b"}]
    assert given(AS_STRINGS, *messages) == [{"role": "system", "content": "a\n\nb"}, USER]
    assert given(AS_STRINGS + "{# 'developer' #}", *messages) == [
        *messages[:2],
        messages[2] | {"tools": None},
    ]


def test_tools_are_rebuilt_in_the_engines_order():
    tools = [{"function": {"extra": 1, "strict": True, "parameters": {"b": "<ö>", "a": 1}, "name": "f"}}]
    assert render("{{ tools | tojson }}", tools=tools) == (
        '[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"b": "<ö>", "a": 1}, "strict": true}}]'
    )


@pytest.mark.parametrize(
    ("arguments", "parsed"), [('{"a": 1}', {"a": 1}), ("", {}), ("{", {}), ("[1]", {}), (None, {})]
)
def test_tool_call_arguments_become_an_object(arguments, parsed):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    (turn,) = given(AS_STRINGS, {"role": "assistant", "tool_calls": [call]})
    assert turn["tool_calls"][0]["function"]["arguments"] == parsed


def test_reasoning_is_mirrored_and_empty_fields_are_dropped():
    message = {
        "role": "assistant",
        "content": "",
        "reasoning": "new",
        "reasoning_content": "old",
        "tool_calls": [],
        "name": None,
    }
    mirrored = dict.fromkeys(("reasoning", "reasoning_content"), "new")
    assert given(AS_STRINGS, message) == [{"role": "assistant", "content": "", **mirrored}]


def test_variables_reach_the_template():
    source = "{{ bos_token }} {{ add_generation_prompt }} {{ enable_thinking }} {{ x }}"
    assert render(source, reasoning_effort="none", chat_template_kwargs={"x": 1}) == "<s> True False 1"
    fields = {
        "reasoning_effort": "low",
        "add_generation_prompt": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert render(source, **fields) == "<s> False False "


@pytest.mark.parametrize(("expression", "expected"), [("m.content", "<so, "), ("m.content | trim", "<so,")])
def test_a_continued_message_ends_the_text(expression, expected):
    source = f"{{% for m in messages %}}<{{{{ {expression} }}}}>{{% endfor %}}"
    message = {"role": "assistant", "content": "so, "}
    assert render(source, message, continue_final_message=True, add_generation_prompt=False) == expected


@pytest.mark.parametrize(
    ("source", "fields", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("x", {"continue_final_message": True}, "add_generation_prompt"),
        ("x", {"continue_final_message": True, "add_generation_prompt": False}, "does not print"),
        ("x", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ("x", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, r"messages\[0\].content"),
    ],
)
def test_what_cannot_be_rendered_is_refused(source, fields, cause):
    with pytest.raises(InvalidTextError, match=cause):
        render(source, **fields)
