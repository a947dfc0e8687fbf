"""Tells from a body's fields which of the engine's routes it is meant for."""

from collections.abc import Callable
from operator import attrgetter

from kvindex.tokenization.apis.fields import BILLING_LINE, Body, ChatMessage, Json
from kvindex.tokenization.backend import Api
from kvindex.tokenization.profiles import SGLANG, Profiles


def _has_any(names: str) -> Callable[[object], bool]:
    values, absent = attrgetter(*names.split()), (None,) * len(names.split())
    return lambda owner: values(owner) != absent


_has_embedding_field = _has_any("encoding_format dimensions embed_dtype endianness use_activation padding")
_has_tokenizing_field = _has_any("add_special_tokens add_generation_prompt truncate_prompt_tokens")
_has_responses_field = _has_any(
    "instructions tools tool_choice parallel_tool_calls reasoning max_output_tokens previous_response_id "
    "conversation store include text_options truncation prompt_cache_key metadata stream temperature top_p"
)
_has_messages_field = _has_any("system stop_sequences output_config")
_has_chat_field = _has_any(
    "response_format max_completion_tokens stop n seed logprobs frequency_penalty "
    "presence_penalty stream_options parallel_tool_calls documents chat_template add_generation_prompt "
    "continue_final_message add_special_tokens truncate_prompt_tokens input_ids reasoning echo"
)
"""`reasoning_effort` and `thinking` are not here, since clients send both to either route."""
_is_chat_message = _has_any("name task reasoning reasoning_content tool_calls tool_call_id tools refusal")
_MESSAGES_ROLES = ("user", "assistant", "system")
_MESSAGES_BLOCKS = (
    *("tool_use", "tool_result", "redacted_thinking", "search_result", "tool_addition", "tool_removal"),
)


def tell_api(body: Body, profiles: Profiles) -> tuple[Api, Api | None]:
    """Return the likeliest kind, and another that the body could be meant as and may get other ids as."""
    if body.messages is not None:
        if _has_embedding_field(body):
            return Api.EMBEDDINGS, None
        return _chat_or_messages(body, body.messages, profiles)
    if body.input is None or isinstance(body.prompt, str | list):
        is_continued = body.prompt is None and (body.previous_response_id or body.conversation)
        return Api.RESPONSES if is_continued else Api.COMPLETIONS, None
    if _has_embedding_field(body) or (isinstance(body.input, list) and str in map(type, body.input[:1])):
        return Api.EMBEDDINGS, None
    if _has_responses_field(body):
        return Api.RESPONSES, None
    if _has_tokenizing_field(body) or body.embed_overrides:
        return Api.EMBEDDINGS, None
    # OpenAI's own clients always send `encoding_format` with embeddings.
    return Api.RESPONSES, Api.EMBEDDINGS if isinstance(body.input, str) else None


def _chat_or_messages(body: Body, messages: list[ChatMessage], profiles: Profiles) -> tuple[Api, Api | None]:
    if body.tools:  # Neither route takes the other's tools.
        is_messages = "input_schema" in body.tools[0] or body.tools[0].keys() >= {"name", "type"}
        is_messages &= body.tools[0].get("type") != "function"
        return Api.MESSAGES if is_messages else Api.CHAT, None
    lists = [message for message in messages if type(message.content) is not str]
    blocks = [block for message in lists for block in message.content or () if isinstance(block, dict)]
    choice = body.tool_choice.get("type") if isinstance(body.tool_choice, dict) else None
    if choice in ("auto", "any", "tool", "none") or any(map(_is_messages_block, blocks)):
        return Api.MESSAGES, None
    has_messages_field, thinking = _has_messages_field(body), isinstance(body.thinking, dict)
    if not has_messages_field:
        if body.max_tokens is None or _has_chat_field(body):
            return Api.CHAT, None
        has_options = thinking or body.reasoning_effort is not None or body.tools is not None
        if (not has_options and _is_plain(messages, lists, profiles)) or any(map(_is_chat_message, messages)):
            return Api.CHAT, None
    if _messages_route_refuses(body, messages, blocks):
        return Api.CHAT, None
    has_hint = body.metadata or any("cache_control" in block or "thinking" in block for block in blocks)
    if has_messages_field or thinking or (has_hint and body.reasoning_effort is None):
        return Api.MESSAGES, Api.CHAT
    return Api.CHAT, Api.MESSAGES


def _is_messages_block(block: Json) -> bool:
    return block.get("type") in _MESSAGES_BLOCKS or "source" in block


def _messages_route_refuses(body: Body, messages: list[ChatMessage], blocks: list[Json]) -> bool:
    return (
        body.tool_choice is not None
        or any(message.role not in _MESSAGES_ROLES or message.content is None for message in messages)
        or any(block.get("type") not in ("text", "thinking", "tool_reference") for block in blocks)
    )


def _is_plain(messages: list[ChatMessage], lists: list[ChatMessage], profiles: Profiles) -> bool:
    """Tell whether both routes surely make the same of these messages. `lists` have no string content."""
    first, roles = messages[0], [message.role for message in messages]
    if first.role == "system":
        text = first.content
        if not isinstance(text, str) or not text or text.startswith(BILLING_LINE):
            return False
        if profiles & SGLANG and (text[0].isspace() or text[-1].isspace()):
            return False
    if "system" in roles[1:] or (lists and profiles & SGLANG):
        return False
    return all(
        message.content
        and all(isinstance(p, dict) and len(p) == 2 and p.get("text") for p in message.content)
        for message in lists
    )
