"""Requests that between them use every chat feature."""

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weigh",
            "description": "Weigh one <crate> & report größe",
            "parameters": {
                "type": "object",
                "properties": {"shelf": {"type": "integer", "description": "Where it is"}},
                "required": ["shelf"],
            },
        },
    }
]
_SYSTEM = {"role": "system", "content": "You help in a warehouse."}
_USER = {"role": "user", "content": "What does the crate on shelf 4 weigh? 重さは? "}
_ANSWER = {"role": "assistant", "content": "About 12 kg. "}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weigh", "arguments": '{"shelf": 4}'}}

CHATS = {
    "plain": {"messages": [_USER]},
    "several turns": {"messages": [_SYSTEM, _USER, _ANSWER, _USER]},
    "no generation prompt": {"messages": [_USER, _ANSWER], "add_generation_prompt": False},
    "continued": {
        "messages": [_USER, _ANSWER],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "tools": {"messages": [_SYSTEM, _USER], "tools": _TOOLS},
    "tool call": {
        "messages": [
            _USER,
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "content": "12", "tool_call_id": "call00001"},
        ],
        "tools": _TOOLS,
    },
    "reasoning": {"messages": [_USER, _ANSWER | {"reasoning_content": "It looked light."}, _USER]},
    "template variables": {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": False}},
    "parts": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in ("One.", "Two.")]}]
    },
}
