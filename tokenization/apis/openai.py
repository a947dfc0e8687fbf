"""Reads chats, completions and embeddings requests, which differ only in a few fields by engine."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.apis.fields import Body, InputItem, Json, TextRequest, checked
from kvindex.tokenization.apis.tools import sglang_doubt, sglang_tools, vllm_tools
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import ENGINE_CAN
from kvindex.tokenization.profiles import REASONING_PARSER, SGLANG, SGLANG_1_0, VLLM_0_32, Choices

VLLM_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SGLANG_EFFORTS = (*VLLM_EFFORTS, "ultra")
_Ids = list[Annotated[int, Meta(ge=0, lt=2**32)]]


class _Named(msgspec.Struct):
    """Anything with a name."""

    name: str


class _NamedChoice(msgspec.Struct):
    """A `tool_choice` that names a function."""

    function: _Named
    type: Literal["function"] = "function"


def history_in_engine(field: str) -> InvalidTextError:
    return InvalidTextError(f"{field}: the history is in the engine; send the whole conversation instead")


def check_effort(effort: object, efforts: tuple[str, ...], place: str) -> None:
    if effort is not None and effort not in efforts:
        raise InvalidTextError(f"{place}: must be one of {', '.join(efforts)}")


def read_completion(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    if body.prompt_embeds:
        raise InvalidTextError("prompt_embeds: a prompt of vectors has no token ids")
    if not body.prompt or (not any(body.prompt) and choices.among(SGLANG)):
        raise InvalidTextError("prompt: a completion needs one that is not empty")
    if body.session_params and choices.among(SGLANG):
        raise history_in_engine("session_params")
    request = _of_texts(body, body.prompt, choices)
    if body.suffix is None:
        return request
    if choices.among(SGLANG):
        request.doubt = (
            "suffix: SGLang uses it if it runs with --completion-template" if body.suffix else None
        )
    elif traits.fills_in_middle:
        raise EngineNeededError(f"suffix: vLLM's own code puts it into the prompt; {ENGINE_CAN}")
    elif not traits.is_guess:
        raise InvalidTextError("suffix: vLLM takes none for this model")
    else:
        request.doubt = traits.doubt_about("suffix")
    return request


def _of_texts(body: Body, texts: str | list[str], choices: Choices) -> TextRequest:
    adds = body.add_special_tokens is not False or choices.among(SGLANG)
    return TextRequest(prompt=texts, cache_salt=body.cache_salt, add_special_tokens=adds)


def read_embeddings(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    items = body.input if isinstance(body.input, list) else []
    texts = [item for item in items if isinstance(item, str)]
    if body.messages is None and isinstance(body.input, str):
        request = _of_texts(body, body.input, choices)
    elif body.messages is None and texts and len(texts) == len(items):
        request = _of_texts(body, texts, choices)
    else:
        request = _embedded_chat(body, items, choices)
    if body.padding == "max_length" and not choices.among(SGLANG):
        request.doubt = "padding: the engine pads the prompt to a length of its own"
    if body.embed_overrides and choices.among(SGLANG):
        request.doubt = "embed_overrides: the engine puts vectors in place of some tokens"
    return request


def _embedded_chat(body: Body, items: list[str | InputItem], choices: Choices) -> TextRequest:
    messages = body.messages or [item.as_message() for item in items if isinstance(item, InputItem)]
    if choices.among(SGLANG):
        if items and len(messages) == len(items) and not any(message.role for message in messages):
            raise EngineNeededError(f"input: only texts can be tokenized here; {ENGINE_CAN}")
        raise InvalidTextError("input: for SGLang it must be a text or a list of texts")
    if not body.messages and not (0 < len(messages) == len(items) and all(m.role for m in messages)):
        raise InvalidTextError("input: must be a text, a list of texts or a list of messages")
    return TextRequest(
        messages=messages,
        cache_salt=body.cache_salt,
        chat_template=body.chat_template,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=bool(body.add_generation_prompt),
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
    )


def read_chat(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    if body.messages is None:
        raise InvalidTextError("messages: a chat needs them")
    return _sglang_chat(body, choices, traits) if choices.among(SGLANG) else _vllm_chat(body, choices)


def _vllm_chat(body: Body, choices: Choices) -> TextRequest:
    check_effort(body.reasoning_effort, VLLM_EFFORTS, "reasoning_effort")
    if body.tools == [] and choices.among(VLLM_0_32):
        raise InvalidTextError("tools: may not be empty")
    if body.tool_choice == "auto" and not body.tools and choices.among(VLLM_0_32):
        raise InvalidTextError("tool_choice: needs tools")
    tools = vllm_tools(body.tools) if body.tools else None
    if body.tool_choice is not None:
        _chosen_tools(body, tools or [])
    request = replace(body, tools=tools, input_ids=None)
    reused = isinstance(body.kv_transfer_params, dict) and body.kv_transfer_params.get("prompt_token_ids")
    if reused and not body.echo and not body.has_media:
        field = "kv_transfer_params.prompt_token_ids"
        request.input_ids = checked(reused, _Ids, field)
        if not choices.among(VLLM_0_32):
            request.doubt = f"{field}: the engine's KV connector decides whether they are the prompt"
    return request


def _chosen_tools(body: Body, tools: list[Json]) -> list[Json] | None:
    """Return the tools that `tool_choice` leaves to the model."""
    choice = body.tool_choice
    if isinstance(choice, dict):
        name = checked(choice, _NamedChoice, "tool_choice").function.name
        tools = [t for t in tools if t["function"]["name"] == name]
    elif choice not in (None, "none", "auto", "required"):
        raise InvalidTextError("tool_choice: must be none, auto, required or a function")
    if not tools and choice not in (None, "none", "auto") and not any(m.tools for m in body.messages or ()):
        raise InvalidTextError("tool_choice: asks for a tool that is not in tools")
    return None if choice == "none" else tools or None


def _sglang_chat(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    if body.session_params:
        raise history_in_engine("session_params")
    effort, thinks = _sglang_reasoning(body, choices)
    request = TextRequest(
        messages=body.messages,
        cache_salt=body.cache_salt,
        tools=_chosen_tools(body, sglang_tools(body.tools or [], choices)),
        chat_template_kwargs=sglang_variables(body.chat_template_kwargs, effort, thinks),
        continue_final_message=body.continue_final_message,
        input_ids=body.input_ids,
    )
    request.doubt = sglang_doubt(request.tools, choices)
    if body.doc_split_options and choices.among(SGLANG_1_0):
        request.doubt = "doc_split_options: the engine may make several prompts of the request"
    if body.response_format and traits.reads_response_format and choices.among(SGLANG_1_0 & REASONING_PARSER):
        request.doubt = "response_format: with some of SGLang's reasoning parsers it reaches the prompt"
    return request


def sglang_variables(given: Json | None, effort: object, thinks: bool | None) -> Json:
    """Return what SGLang tells the template. The request's own variables win."""
    variables = {} if thinks is None else {"thinking": thinks, "enable_thinking": thinks}
    variables |= given or {}
    if variables.get("reasoning_effort") is None:
        variables.pop("reasoning_effort", None)
        return variables if effort is None else variables | {"reasoning_effort": effort}
    return variables


def _sglang_reasoning(body: Body, choices: Choices) -> tuple[object, bool | None]:
    """Return a chat's effort, and whether it asks for thinking. Three fields can say either."""
    reasoning = body.reasoning if isinstance(body.reasoning, dict) else {}
    thinking = body.thinking if isinstance(body.thinking, dict) and choices.among(SGLANG_1_0) else None
    efforts = {
        "thinking.effort": (thinking or {}).get("effort"),
        "reasoning.effort": reasoning.get("effort"),
        "reasoning.reasoning_effort": reasoning.get("reasoning_effort"),
        "reasoning_effort": body.reasoning_effort,
    }
    effort = next((_sglang_effort(e, place, choices) for place, e in efforts.items() if e is not None), None)
    if thinking is not None and thinking.get("type") is not None:
        return effort, thinking["type"] != "disabled"
    if effort is not None:
        return effort, effort != "none"
    enabled = reasoning.get("enable") if reasoning.get("enabled") is None else reasoning["enabled"]
    if isinstance(enabled, str):
        enabled = enabled.strip().lower() in ("1", "true", "yes", "y", "on")
    return None, True if enabled or thinking is not None else None


def _sglang_effort(effort: object, place: str, choices: Choices) -> object:
    if effort == "off" and choices.among(SGLANG_1_0):
        return "none"
    try:
        return msgspec.convert(effort, Annotated[float, Meta(ge=0, le=0.99)], strict=False)
    except msgspec.ValidationError:
        check_effort(effort, SGLANG_EFFORTS, place)
        return effort
