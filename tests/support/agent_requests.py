"""Seeded requests of every kind, shaped like those of agents. `oddness` is the chance of each rare shape."""

import json
import random

from kvindex.tokenization.backend import Api

ROUTES = {
    Api.CHAT: "/v1/chat/completions",
    Api.COMPLETIONS: "/v1/completions",
    Api.RESPONSES: "/v1/responses",
    Api.MESSAGES: "/v1/messages",
}
BILLING = "x-anthropic-billing-header: cch=1f3;"
_TEXTS = ("Weigh it.", "Steps:\n\n1. lift\n2. read", " größe ½ ", "重さは?", 'a <b> & "c"', "ok\n")
_SCHEMAS = (
    {"type": "object", "properties": {"shelf": {"type": "integer", "description": "Where"}}},
    {"properties": {"to": {"type": "string", "default": 1.0}}, "required": ["to"]},
    {"type": "object", "properties": {}, "additionalProperties": False},
)
_ODD_SCHEMAS = (
    {},
    {"type": "object", "properties": {"n": {"type": "int32"}, "s": {"type": ["str", "null"]}}},
)
_ARGUMENTS = ({}, {"shelf": 4}, {"to": "Zürich", "deep": {"list": [1, None, 2.0]}})
_NAMES = ("weigh", "move", "count")


class AgentRequests:
    """Makes requests. A turn is a user's text, some rounds of tool calls, and an answer."""

    def __init__(self, seed, oddness=0.06):
        self._rng, self._oddness = random.Random(seed), oddness

    def some(self, count):
        """Return pairs of kind and body."""
        kinds = self._rng.choices([*ROUTES], (5, 1, 5, 5), k=count)
        return [(kind, json.loads(json.dumps(getattr(self, kind)()))) for kind in kinds]

    def _pick(self, *options):
        return self._rng.choice(options)

    def _odd(self, usual, *rare):
        return self._pick(*rare) if self._rng.random() < self._oddness else usual

    def _extras(self, **fields):
        """Return a few of these fields, each with one of its values."""
        return {name: self._pick(*values) for name, values in fields.items() if self._odd(False, True)}

    def _text(self):
        return self._odd(self._pick(*_TEXTS), "", " ", BILLING, f"{BILLING}\nBe brief.")

    def _content(self, kind="text", **extras):
        parts = [
            {"type": kind, "text": self._text()} | self._extras(**extras)
            for _ in range(self._odd(self._pick(1, 1, 2), 0))
        ]
        return self._pick(self._text(), parts)

    def _steps(self):
        """Yield who speaks, with the ids of the tool calls that belong to the step."""
        for turn in range(self._pick(1, 1, 2, 3)):
            if turn:
                yield "assistant", []
            yield from self._odd([], [("system", [])], [("user", [])], [("assistant", [])])
            yield "user", []
            for step in range(self._pick(0, 0, 1, 2)):
                ids = [f"call0{turn}{step}0{i}" for i in range(self._pick(1, 1, 2))]
                yield "assistant", ids
                yield "tool", self._odd(ids, ids[::-1])
        yield from self._odd([], [("assistant", [])], [("system", [])])

    def _functions(self, schema_field):
        functions = []
        for name in _NAMES[: self._pick(0, 1, 3)]:
            fields = [("name", name), (schema_field, self._odd(self._pick(*_SCHEMAS), *_ODD_SCHEMAS))]
            fields += self._pick([], [("description", self._text())], [("description", "Does it.")])
            fields += self._extras(strict=(True, False, None), defer_loading=(True, False)).items()
            functions.append(dict(self._rng.sample(fields, len(fields))))
        return functions

    def _arguments(self):
        return self._odd(json.dumps(self._pick(*_ARGUMENTS), ensure_ascii=False), "", "{", "[1]", "null")

    def _variables(self):
        return (
            *({"enable_thinking": False}, {"thinking": True}, {"reasoning_effort": "low"}, {"tone": "auto"}),
            *({"tone": None}, {"tone": "dry"}, {"enable_thinking": None}, {"add_generation_prompt": False}),
        )

    def completions(self):
        prompt = self._pick(self._text(), [self._text(), self._text()])
        return {"prompt": prompt} | self._extras(add_special_tokens=(False,), suffix=("}",))

    def chat(self):
        messages = [{"role": self._pick("system", "developer"), "content": self._content()}]
        messages = self._pick([], messages)
        for role, ids in self._steps():
            if role == "tool":
                messages += [
                    {"role": role, "tool_call_id": each, "content": self._content()}
                    | self._extras(name=("weigh",))
                    for each in ids
                ]
                continue
            message = {"role": role, "content": self._content(cache_control=({"type": "ephemeral"},))}
            message |= self._extras(name=("ann",))
            if role == "assistant":
                message |= self._pick(
                    {}, {}, {"reasoning": self._text()}, {"reasoning_content": self._text()}
                )
                thought = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
                message |= self._extras(
                    content=(None, thought, [{"type": "refusal", "refusal": "No."}]),
                    refusal=("No.", None),
                    tool_calls=([], None),
                    phase=("commentary",),
                )
            if ids:
                message["tool_calls"] = [self._chat_call(each) for each in ids]
                message["content"] = self._pick(None, "", message["content"])
            messages.append(message)
        body = {"messages": messages} | self._pick({}, {"max_tokens": 8})
        if functions := self._functions("parameters"):
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        body |= self._extras(
            tool_choice=("none", "auto", "required", {"type": "function", "function": {"name": "move"}}),
            reasoning_effort=("none", "low", "high"),
            reasoning=({"effort": "low"}, {"enabled": True}),
            thinking=({"type": "disabled"}, {"type": "enabled"}),
            chat_template_kwargs=self._variables(),
            documents=([{"title": "t", "text": "d"}],),
            response_format=({"type": "json_object"},),
            add_generation_prompt=(False,),
        )
        return body | self._odd({}, {"continue_final_message": True, "add_generation_prompt": False})

    def _chat_call(self, call_id):
        function = [("name", self._pick(*_NAMES)), ("arguments", self._arguments())]
        fields = [("id", call_id), ("type", "function"), ("function", dict(self._rng.sample(function, 2)))]
        fields += self._extras(index=(0,)).items()
        return dict(self._rng.sample(fields, len(fields)))

    def responses(self):
        items = []
        for role, ids in self._steps():
            if role == "tool":
                kind = self._odd("function_call_output", "custom_tool_call_output")
                items += [{"type": kind, "call_id": i, "output": self._content("input_text")} for i in ids]
            elif role == "assistant":
                items += self._output_items(ids)
            else:
                role = self._pick(role, "developer") if role == "system" else role
                items.append(
                    self._pick({}, {"type": "message"})
                    | {"role": role, "content": self._content("input_text")}
                )
        body = {"input": self._odd(items, self._text())} | self._pick({}, {"instructions": self._text()})
        tools = [{"type": "function"} | function for function in self._functions("parameters")]
        custom = {"type": "custom", "name": "patch", "description": "Edits."}
        grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
        group = {"type": "namespace", "name": "depot", "description": "All.", "tools": [*tools[:1], custom]}
        for tool in (custom, group, {"type": "web_search"}, {"type": "tool_search", "execution": "client"}):
            tools += self._odd([], [tool], [tool | {"format": grammar} if tool is custom else tool])
        if tools or self._odd(False, True):
            body["tools"] = tools
        return body | self._extras(
            reasoning=({"effort": "low"}, {"effort": "none"}, {"summary": "auto"}, {"effort": None}),
            tool_choice=("none", "auto", "required", {"type": "function", "name": "move"}),
            chat_template_kwargs=self._variables(),
            text=({"format": {"type": "json_object"}},),
            store=(False,),
        )

    def _output_items(self, ids):
        items, status = [], self._odd("completed", "incomplete", "in_progress")
        if self._pick(False, True):
            summary = [{"type": "summary_text", "text": self._text()} for _ in range(self._pick(0, 1, 2))]
            content = self._pick({}, {"content": [{"type": "reasoning_text", "text": self._text()}]})
            items.append({"type": "reasoning", "id": "rs_1", "summary": summary, **content})
            items[-1] |= self._extras(encrypted_content=(None, "", "abc"))
        for _ in range(self._odd(self._pick(0, 1) if ids else 1, 0, 2)):
            parts = [
                {"type": "output_text", "text": self._text(), "annotations": []}
                for _ in range(self._odd(1, 0, 2))
            ]
            whole = {"type": "message", "id": "msg_1", "status": status, "content": parts}
            message = self._pick({"content": self._text()}, self._odd(whole, {"content": parts}))
            items.append({"role": "assistant"} | message | self._extras(phase=("commentary", "final_answer")))
        for each in ids:
            usual = {"type": "function_call", "name": self._pick(*_NAMES), "arguments": self._arguments()}
            call = self._odd(usual, {"type": "custom_tool_call", "name": "patch", "input": self._text()})
            items.append(call | {"call_id": each} | self._extras(id=("fc_1",), namespace=("depot",)))
        found = [{"type": "function", "name": "weigh", "parameters": _SCHEMAS[0]}]
        search = [
            {"type": "tool_search_call", "call_id": "s1", "execution": "client", "arguments": {"query": "ö"}},
            {"type": "tool_search_output", "call_id": "s1", "execution": "client", "tools": found},
        ]
        added = [{"type": "additional_tools", "role": "developer", "tools": found}]
        return self._odd([], [], [], search, added) + items

    def messages(self):
        messages, cached = [], {"cache_control": ({"type": "ephemeral"},)}
        for role, ids in self._steps():
            content = self._content(**cached)
            if role == "tool":
                role, content = "user", [self._result(each) for each in ids]
                for place in self._pick((), (), (len(ids),), self._odd((), (0,))):
                    content.insert(place, {"type": "text", "text": self._text()})
            elif role == "assistant" and (ids or self._pick(False, True)):
                content = self._assistant_blocks(ids)
            elif role == "system" and self._pick(False, False, True):
                kind = self._pick("tool_addition", "tool_removal")
                content = [{"type": kind, "tool": {"type": "tool_reference", "name": "weigh"}}]
            messages.append({"role": role, "content": content})
        body = {"max_tokens": 2048, "messages": messages} | self._pick(
            {}, {"system": self._content(**cached)}
        )
        if tools := self._functions("input_schema"):
            body["tools"] = tools + self._odd([], [{"type": "web_search_20250305", "name": "web_search"}])
        return body | self._extras(
            thinking=({"type": "disabled"}, {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}),
            output_config=({"effort": "low"}, {"effort": "xhigh"}),
            tool_choice=(
                {"type": "auto"},
                {"type": "none"},
                {"type": "any"},
                {"type": "tool", "name": "move"},
            ),
            chat_template_kwargs=self._variables(),
            metadata=({"user_id": "u"},),
        )

    def _assistant_blocks(self, ids):
        thought = {"type": "thinking", "thinking": self._text()} | self._odd({"signature": "s"}, {})
        blocks = self._odd(
            self._pick([], [thought]), [thought] * 2, [{"type": "redacted_thinking", "data": "x"}]
        )
        blocks += [{"type": "text", "text": self._text()} for _ in range(self._pick(0, 1, 1, 2))]
        return blocks + [
            {"type": "tool_use", "id": each, "name": self._pick(*_NAMES), "input": self._pick(*_ARGUMENTS)}
            for each in ids
        ]

    def _result(self, call_id):
        reference = {"type": "tool_reference", "tool_name": "weigh"}
        content = self._odd(self._content(), [reference], [{"type": "text", "text": "Found"}, reference])
        result = {"type": "tool_result", "tool_use_id": call_id} | self._odd({"content": content}, {})
        return result | self._extras(is_error=(True,))
