"""Finds out how an engine tokenizes, by comparing its ids for a few requests with our own."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeAlias

import msgspec

from kvindex.errors import EngineNeededError, InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import Api, Encoded, Ids, Job
from kvindex.tokenization.profiles import ALL, Profiles
from kvindex.tokenization.served import Served

_TEXT = "Rules:\n\n1. Be   brief,\n\t    1234567 or \u00bd. Cafe\u0301 ISN'T \u91cd\u3055 \u0915\u093f\r\n  "
_MARKS = " a</s> b<|im_end|>c<|endoftext|> d<|eot_id|>\n<think>"
_USER = {"role": "user", "content": "Weigh it."}
_SYSTEM = {"role": "system", "content": "Be brief."}
_ANSWER = {"role": "assistant", "content": "It weighs 12 kg."}
_PARTS = {"role": "user", "content": [{"type": "text", "text": text} for text in ("One.", "Two.")]}
_TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "weigh"}}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weigh", "arguments": '{"shelf": 4}'}}
_TOOL_USE = [
    {"role": "assistant", "content": "", "reasoning_content": "It is heavy.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "12 kg"},
]
_PROBES = {
    "a completion": (Api.COMPLETIONS, {"prompt": _TEXT + _MARKS}),
    "a chat": (Api.CHAT, {"messages": [{"role": "user", "content": _TEXT}]}),
    "a chat with a system prompt and earlier turns": (
        Api.CHAT,
        {"messages": [_SYSTEM, _USER, _ANSWER, _USER]},
    ),
    "a Messages request with thinking disabled": (
        Api.MESSAGES,
        {"messages": [_USER], "max_tokens": 1, "thinking": {"type": "disabled"}},
    ),
    "a chat with two text parts": (Api.CHAT, {"messages": [_PARTS]}),
    "a chat with a tool call": (Api.CHAT, {"messages": [_USER, *_TOOL_USE], "tools": _TOOLS}),
    "a chat with an unused tool": (Api.CHAT, {"messages": [_USER], "tools": _TOOLS, "tool_choice": "none"}),
}

Encode: TypeAlias = Callable[[Job], Awaitable[Encoded]]
Answers: TypeAlias = Mapping[str, Ids]
"""An engine's ids for each probe that it has rendered beyond doubt."""


class Fit(NamedTuple):
    """How an engine's answers compare with ours."""

    profiles: Profiles
    """Those that the engine may have."""
    misfit: str | None = None
    """Why we cannot tokenize as it does."""


async def ask_probes(engine: Encode) -> Answers:
    """Collect an engine's answers. A refusal shows nothing: it may only lack a tool parser."""
    answers = {}
    for name in _PROBES:
        try:
            encoded = await engine(_job(name))
        except InvalidTextError:
            continue
        if not encoded.doubt:
            answers[name] = encoded.ids
    return answers


async def compare(answers: Answers, served: Served, local: Encode) -> Fit:
    """Find the profiles that give all of these answers. The version decides only among those."""
    fitting = served.profiles_of_kind
    for name, ids in answers.items():
        try:
            encoded = await local(_job(name, fitting))
        except EngineNeededError:
            continue
        except NoTokenizerError as error:
            return Fit(served.profiles_of_version, str(error))
        except InvalidTextError as error:
            return Fit(served.profiles_of_version, f"kvindex cannot render {name}: {error}")
        if not encoded.doubt:
            fitting &= sum(each.profiles for each in encoded.renderings if each.prompts == [ids])
        if not fitting:
            return Fit(served.profiles_of_version, f"the engine gives other ids than kvindex for {name}")
    return Fit(fitting & served.profiles_of_version or fitting)


def _job(name: str, profiles: Profiles = ALL) -> Job:
    api, fields = _PROBES[name]
    return Job(msgspec.json.encode(fields), api, profiles)
