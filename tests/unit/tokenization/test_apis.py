"""The chat that each engine makes of each kind of request. One rule a test."""

import base64
import json
import re
import zlib

import msgspec
import pytest

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import Api
from kvindex.tokenization.profiles import (
    REASONING_PARSER,
    SGLANG,
    SGLANG_0_5,
    SGLANG_1_0,
    VLLM,
    VLLM_0_32,
    VLLM_0_36,
    Choices,
)
from kvindex.tokenization.request import convert, decode_body
from tests.support.agent_requests import BILLING

USER = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object"}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits."}
GRAMMAR = {"format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
CALL = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}"}
TOOL = {"name": "f", "input_schema": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def read(api, body, profiles=VLLM, **traits):
    body = decode_body(json.dumps(body).encode())
    return convert(body, api, Choices(profiles), Traits(is_guess=False, **traits))


def responses(*items, profiles=VLLM, **fields):
    return read(Api.RESPONSES, {"input": items or "hi", **fields}, profiles)


def messages(*given, profiles=VLLM, traits=None, **fields):
    return read(Api.MESSAGES, {"messages": given or [USER], **fields}, profiles, **traits or {})


def turns(request):
    return json.loads(msgspec.json.encode(request.messages))


def functions(request):
    return [tool["function"] for tool in request.tools]


def says(role, content=None, **fields):
    return {"role": role, **({} if content is None else {"content": content}), **fields}


def texts(*contents, kind="text"):
    return [{"type": kind, "text": content} for content in contents]


def call(name, arguments, call_id="c"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def thought(**fields):
    return {"type": "reasoning", "summary": []} | fields


def result(content):
    return {"type": "tool_result", "tool_use_id": "c", "content": content}


@pytest.mark.parametrize(
    ("items", "chat"),
    [
        ([says("developer", "a")], [says("developer", "a")]),
        ([says("assistant", texts("a", "b", kind="output_text"))], [says("assistant", "a")]),
        ([says("assistant", "a")] * 2, [says("assistant", "a")] * 2),
        ([thought(content=texts("a", "b"), summary=texts("c"))], [says("assistant", reasoning="a")]),
        ([thought(summary=texts("c", "d"))], [says("assistant", reasoning="c")]),
        ([thought(encrypted_content="")] * 2, [says("assistant", reasoning="")] * 2),
        ([says("assistant", "a"), thought()], [says("assistant", "a", reasoning="")]),
        (
            [thought(), CALL, says("assistant", "a"), CALL],
            [says("assistant", "a", reasoning="", tool_calls=[call("f", "{}")] * 2)],
        ),
        ([CALL | {"namespace": "n"}], [says("assistant", tool_calls=[call("n__f", "{}")])]),
        (
            [{"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "x"}],
            [says("assistant", tool_calls=[call("patch", '{"input": "x"}')])],
        ),
        (
            [{"type": "function_call_output", "call_id": "c", "name": "f", "output": "1"}],
            [says("tool", "1", tool_call_id="c")],
        ),
        (
            [{"type": "custom_tool_call_output", "call_id": "c", "output": texts("1", kind="input_text")}],
            [says("tool", texts("1", kind="input_text"), tool_call_id="c")],
        ),
    ],
)
@pytest.mark.parametrize("profiles", [VLLM_0_32, VLLM_0_36], ids=["0.32", "0.36"])
def test_input_items_become_messages(items, chat, profiles):
    assert turns(responses(*items, profiles=profiles)) == chat


def test_instructions_are_a_system_message_of_their_own():
    assert turns(responses(instructions="")) == [USER]
    assert turns(responses(says("system", "b"), instructions="a")) == [says("system", t) for t in "ab"]


@pytest.mark.parametrize("last", [says("assistant", "a"), thought()])
@pytest.mark.parametrize(
    ("status", "is_open"), [("incomplete", True), ("in_progress", True), ("completed", False)]
)
def test_an_unfinished_last_item_is_continued(last, status, is_open):
    request = responses(USER, last | {"status": status})
    assert request.continue_final_message is is_open
    assert request.adds_generation_prompt is not is_open


def test_flat_tools_are_nested_and_namespaces_are_spelled_out():
    group = {"type": "namespace", "name": "n", "description": "lost", "tools": [FUNCTION]}
    assert json.dumps(functions(responses(tools=[FUNCTION, group]))) == json.dumps(
        [{"name": name, "description": None, "parameters": SCHEMA} for name in ("f", "n__f")]
    )


@pytest.mark.parametrize(("profiles", "word"), [(VLLM_0_32, "freeform text"), (VLLM_0_36, "The text")])
def test_a_custom_tool_takes_one_string(profiles, word):
    (function,) = functions(responses(tools=[CUSTOM], profiles=profiles))
    assert function["parameters"]["required"] == ["input"]
    assert word in function["parameters"]["properties"]["input"]["description"]


def test_newer_vllm_describes_a_grammar():
    (function,) = functions(responses(tools=[CUSTOM | GRAMMAR], profiles=VLLM_0_36))
    assert re.fullmatch(r"Edits\.\n\n.*lark grammar:\nstart: A", function["description"])


def test_the_engines_own_tools_are_left_out():
    search = {"type": "tool_search", "execution": "client"}
    assert responses(tools=[]).tools is None
    assert responses(tools=[{"type": "web_search"}, search], profiles=VLLM_0_32).tools == []
    assert [f["name"] for f in functions(responses(tools=[search], profiles=VLLM_0_36))] == ["tool_search"]


def test_effort_variables_and_salt_are_as_in_a_chat():
    request = responses(reasoning={"effort": "none"}, chat_template_kwargs={"x": 1}, cache_salt="s")
    assert request.template_variables == {"x": 1, "reasoning_effort": "none", "enable_thinking": False}
    assert request.cache_salt == "s"


def test_other_fields_of_a_responses_request_change_nothing():
    others = {
        "text": {"format": {"type": "json_object"}},
        "tool_choice": "none",
        "include": [],
        "store": True,
    }
    assert responses(tools=[FUNCTION], prompt_cache_key="k", **others) == responses(tools=[FUNCTION])


def test_system_blocks_are_joined_with_nothing_and_lose_the_billing_header():
    assert turns(messages(system=texts(f"{BILLING}\nlost", "a", "b"))) == [says("system", "ab"), USER]
    assert turns(messages(system=f"{BILLING}\na")) == [says("system", f"{BILLING}\na"), USER]


def test_a_system_message_stays_in_place_unless_the_template_refuses_that():
    given = (USER, says("system", texts("b", "c")), says("system", f"{BILLING}\nlost"))
    assert turns(messages(*given, system="a")) == [says("system", "a"), USER, says("system", "bc")]
    merged = messages(*given, system="a", traits={"vllm_merges_system": True})
    assert turns(merged) == [says("system", "abc"), USER]


THINKING = [{"type": "thinking", "thinking": text, "signature": "s"} for text in "ab"]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}


@pytest.mark.parametrize(
    ("message", "chat"),
    [
        (says("user", texts("a", "", "b")), [says("user", texts("a", "b"))]),
        (says("user", [texts("a")[0] | {"cache_control": {"type": "ephemeral"}}]), [says("user", "a")]),
        (says("assistant", [*THINKING, {"type": "redacted_thinking"}]), [says("assistant", reasoning="ab")]),
        (
            says("assistant", [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]),
            [says("assistant", tool_calls=[call("f", '{"a": 1}')])],
        ),
        (says("user", [result("1") | {"is_error": True}]), [says("tool", "1", tool_call_id="c")]),
        (
            says("user", [*texts("a"), result(texts("1", "2"))]),
            [says("tool", "1\n2", tool_call_id="c"), says("user", "a")],
        ),
        (says("user", [IMAGE]), [says("user", [IMAGE_URL])]),
        (says("user", [result([IMAGE])]), [says("tool", "", tool_call_id="c"), says("user", [IMAGE_URL])]),
    ],
)
def test_blocks_become_messages(message, chat):
    assert turns(messages(message)) == chat


def test_tool_references_have_a_message_of_their_own_in_older_vllm():
    given = says("user", [result([*texts("1"), {"type": "tool_reference", "tool_name": "f"}])])
    reference = {"type": "tool_reference", "name": "f"}
    assert [turn["content"] for turn in turns(messages(given, profiles=VLLM_0_32))] == ["1", [reference]]
    assert [turn["content"] for turn in turns(messages(given, profiles=VLLM_0_36))] == [
        [reference, *texts("1")]
    ]


def test_a_last_assistant_message_is_not_continued():
    request = messages(USER, says("assistant", "a"))
    assert request.adds_generation_prompt
    assert not request.continue_final_message


def test_a_schema_gets_its_type_last():
    tool = {"name": "f", "input_schema": {"properties": {}}, "strict": False, "defer_loading": True}
    assert json.dumps(functions(messages(tools=[tool]))) == (
        '[{"name": "f", "description": null, "parameters": {"properties": {}, "type": "object"}, '
        '"strict": false, "defer_loading": true}]'
    )


def test_tools_are_added_and_removed_in_order():
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    new = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"name": "h"}}}
    changes = [change("tool_removal", "f"), change("tool_removal", "g"), new, change("tool_addition", "f")]
    request = messages(USER, says("system", changes), tools=[TOOL, TOOL | {"name": "g"}])
    assert [function["name"] for function in functions(request)] == ["f", "h"]


@pytest.mark.parametrize(
    ("thinking", "effort"),
    [
        ({"type": "adaptive"}, "high"),
        ({"type": "enabled", "budget_tokens": 1024}, "high"),
        ({"type": "disabled"}, "low"),
    ],
)
def test_only_disabled_thinking_overrides_the_effort(thinking, effort):
    request = messages(thinking=thinking, output_config={"effort": "high"}, traits={"disabled_effort": "low"})
    assert request.reasoning_effort == effort


def test_variables_and_salt_of_a_messages_request_are_as_in_a_chat():
    request = messages(chat_template_kwargs={"x": 1}, cache_salt="s", metadata={"user_id": "u"})
    assert (request.template_variables, request.cache_salt) == ({"x": 1}, "s")


def test_sglang_keeps_the_order_of_a_tools_keys():
    body = {"messages": [USER], "tools": [{"function": {"parameters": {"type": "dict"}, "name": "f"}}]}
    function = '{"parameters": {"type": "object"}, "name": "f", "description": null}'
    tool = '{"type": "function", "function": ' + function
    assert json.dumps(read(Api.CHAT, body, SGLANG_1_0).tools) == f"[{tool}}}]"
    assert json.dumps(read(Api.CHAT, body, SGLANG_0_5).tools) == f'[{tool}, "defer_loading": null}}]'


def test_only_sglang_shows_just_the_chosen_tools():
    body = {"messages": [USER], "tools": CHAT_TOOLS}
    assert len(read(Api.CHAT, body | {"tool_choice": "none"}).tools) == 2
    assert read(Api.CHAT, body | {"tool_choice": "none"}, SGLANG).tools is None
    assert [f["name"] for f in functions(read(Api.CHAT, body | {"tool_choice": CHAT_TOOLS[1]}, SGLANG))] == [
        "g"
    ]


def test_only_sglang_takes_input_ids():
    body = {"messages": [USER], "input_ids": [1, 2]}
    assert read(Api.CHAT, body).input_ids is None
    assert read(Api.CHAT, body, SGLANG).input_ids == [1, 2]


def test_sglang_reads_the_reasoning_that_it_packed():
    packed = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(b"so")).decode()
    request = responses(thought(encrypted_content=packed), profiles=SGLANG)
    assert turns(request) == [says("assistant", reasoning_content="so")]


def test_embeddings_have_no_template_unless_they_are_messages():
    assert read(Api.EMBEDDINGS, {"input": ["a", "b"]}).texts == ["a", "b"]
    assert read(Api.EMBEDDINGS, {"input": "a"}).adds_special_tokens
    assert not read(Api.EMBEDDINGS, {"input": "a", "add_special_tokens": False}).adds_special_tokens
    assert read(Api.EMBEDDINGS, {"input": "a", "add_special_tokens": False}, SGLANG).adds_special_tokens
    assert turns(read(Api.EMBEDDINGS, {"input": [USER]})) == [USER]
    assert not read(Api.EMBEDDINGS, {"messages": [USER]}).adds_generation_prompt


def in_input(item):
    return {"input": [USER, USER, USER, item], "instructions": "Converting shifts the numbers."}


def in_messages(content):
    return {"messages": [USER, says("user", content)], "system": "Converting shifts the numbers."}


HISTORY = ": the history is in the engine"
CHAT = {"messages": [USER]}


@pytest.mark.parametrize(
    ("api", "profiles", "body", "start"),
    [
        (Api.RESPONSES, VLLM, {"input": "a", "previous_response_id": "r"}, "previous_response_id" + HISTORY),
        (Api.RESPONSES, SGLANG, {"previous_response_id": "r"}, "previous_response_id" + HISTORY),
        (Api.RESPONSES, VLLM, {"input": "a", "conversation": "c"}, "conversation" + HISTORY),
        (Api.RESPONSES, VLLM, in_input({"type": "item_reference", "id": "m"}), "input[3]" + HISTORY),
        (Api.RESPONSES, SGLANG, in_input({"id": "m"}), "input[3]" + HISTORY),
        (Api.CHAT, SGLANG, CHAT | {"session_params": {"id": "s"}}, "session_params" + HISTORY),
        (Api.COMPLETIONS, SGLANG, {"prompt": "a", "session_params": {"id": "s"}}, "session_params" + HISTORY),
        (Api.RESPONSES, VLLM, in_input(thought(encrypted_content="x")), "input[3].encrypted_content:"),
        (Api.RESPONSES, VLLM, in_input({"type": "web_search_call"}), "input[3].type:"),
        (Api.RESPONSES, VLLM, in_input(CALL | {"call_id": None}), "input[3].call_id:"),
        (Api.RESPONSES, VLLM, in_input(says("tool", "1")), "input[3].role:"),
        (Api.RESPONSES, VLLM, in_input(says("user", [{"type": "input_file"}])), "input[3].content[0]:"),
        (Api.RESPONSES, SGLANG_1_0, in_input(CALL | {"arguments": "["}), "input[3].arguments:"),
        (Api.RESPONSES, VLLM, {"input": "a", "prompt": "p"}, "prompt:"),
        (Api.RESPONSES, VLLM, {"input": "a", "prompt": {"id": "p"}}, "prompt:"),
        (Api.RESPONSES, VLLM, {"input": []}, "input:"),
        (Api.RESPONSES, VLLM, {"input": "a", "reasoning": {"effort": "some"}}, "reasoning.effort:"),
        (Api.RESPONSES, VLLM_0_32, {"input": "a", "tools": [CUSTOM | GRAMMAR]}, "tools[0].format:"),
        (Api.RESPONSES, VLLM, {"input": "a", "tools": [{"type": "function"}]}, "tools[0]:"),
        (Api.RESPONSES, VLLM, {"input": "a", "tool_choice": "required"}, "tool_choice:"),
        (
            Api.MESSAGES,
            VLLM,
            CHAT | {"tools": [{"type": "web_search_1", "name": "w"}]},
            "tools[0].input_schema:",
        ),
        (Api.MESSAGES, VLLM, in_messages([{"type": "document"}]), "messages[1].content[0].type:"),
        (Api.MESSAGES, VLLM, in_messages([{"type": "text", "text": 1}]), "messages[1].content[0].text:"),
        (Api.MESSAGES, VLLM, {"messages": [says("tool", "1")]}, "messages[0].role:"),
        (Api.MESSAGES, VLLM, CHAT | {"thinking": {"type": "enabled"}}, "thinking.budget_tokens:"),
        (Api.MESSAGES, VLLM, CHAT | {"output_config": {"effort": "none"}}, "output_config.effort:"),
        (
            Api.MESSAGES,
            VLLM,
            CHAT | {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}},
            "tool_choice:",
        ),
        (Api.MESSAGES, SGLANG & ~REASONING_PARSER, CHAT | {"thinking": {"type": "adaptive"}}, "thinking:"),
        (Api.CHAT, VLLM, CHAT | {"tools": [TOOL]}, "tools[0]:"),
        (Api.CHAT, VLLM_0_32, CHAT | {"tools": []}, "tools:"),
        (Api.CHAT, VLLM, CHAT | {"tool_choice": "required"}, "tool_choice:"),
        (Api.CHAT, VLLM, CHAT | {"reasoning_effort": "ultra"}, "reasoning_effort:"),
        (Api.CHAT, VLLM, {"prompt": "a"}, "messages:"),
        (Api.COMPLETIONS, VLLM, {"prompt": ""}, "prompt:"),
        (Api.COMPLETIONS, VLLM, {"prompt": "a", "suffix": "b"}, "suffix:"),
        (Api.COMPLETIONS, VLLM, {"prompt": "a", "prompt_embeds": "AA"}, "prompt_embeds:"),
        (Api.EMBEDDINGS, VLLM, {"input": []}, "input:"),
        (Api.EMBEDDINGS, SGLANG, {"input": [USER]}, "input:"),
    ],
)
def test_a_refusal_names_the_callers_field(api, profiles, body, start):
    with pytest.raises(InvalidTextError, match=f"^{re.escape(start)}") as refusal:
        read(api, body, profiles)
    assert not isinstance(refusal.value, EngineNeededError)


NESTED = {"name": "f", "parameters": {"properties": {"a": {"$defs": {"b": SCHEMA}}}}}
THINKS = CHAT | {"thinking": {"type": "adaptive"}}


@pytest.mark.parametrize(
    ("api", "profiles", "body", "traits", "field"),
    [
        (Api.COMPLETIONS, SGLANG, {"prompt": "a", "suffix": "b"}, {}, "suffix"),
        (Api.EMBEDDINGS, VLLM, {"input": "a", "padding": "max_length"}, {}, "padding"),
        (Api.EMBEDDINGS, SGLANG, {"input": "a", "embed_overrides": [[[0.5]]]}, {}, "embed_overrides"),
        (Api.CHAT, SGLANG_1_0, CHAT | {"doc_split_options": {"a": 1}}, {}, "doc_split_options"),
        (Api.CHAT, SGLANG_1_0, CHAT | {"tools": [{"function": NESTED}]}, {}, "tools"),
        (
            Api.CHAT,
            SGLANG,
            CHAT | {"response_format": SCHEMA},
            {"reads_response_format": True},
            "response_format",
        ),
        (
            Api.CHAT,
            SGLANG,
            CHAT | {"reasoning_effort": "low"},
            {"sglang_rewrites_thinking": True},
            "reasoning_effort",
        ),
        (Api.MESSAGES, SGLANG, THINKS, {"sglang_knows_switch": False}, "thinking"),
        (
            Api.RESPONSES,
            VLLM_0_32,
            in_input({"type": "additional_tools", "role": "developer"}),
            {},
            "input[3]",
        ),
    ],
)
def test_what_depends_on_more_than_the_files_is_in_doubt(api, profiles, body, traits, field):
    assert read(api, body, profiles, **traits).doubt.startswith(f"{field}:")
