"""Chooses a model's chat template, and runs it as an engine would."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from jinja2 import TemplateError

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.apis.fields import ChatMessage, Json, TextRequest
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import ENGINE_CAN, ModelSpec
from kvindex.tokenization.chat import conversation, sglang_conversation
from kvindex.tokenization.chat.content_format import sglang_wants_parts, wants_parts
from kvindex.tokenization.chat.probes import find_traits
from kvindex.tokenization.chat.sandbox import SANDBOX, take_output
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.profiles import REASONING_AS_THINKING, SGLANG, VLLM, VLLM_0_32, Choices

_CUT = "<kvindex-continue-here>"
_MAX_QUOTED_ERROR = 300
_READS_THINKING = re.compile(r"""\.thinking\b|["']thinking["']""")


class Prompt(NamedTuple):
    """A chat's text."""

    parts: list[str]
    """Left apart, since a join would copy all the text at the width of its widest character."""
    continuation: str = ""
    """The start of the answer, where the engine tokenizes that apart."""


class ChatTemplate:
    """One compiled chat template, with the shape of messages that each engine thinks it expects."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Compile the source. Raises jinja2.TemplateError if it is not a template."""
        tree = SANDBOX.parse(source)
        self._as_parts = wants_parts(tree)
        self._old_vllm_differs = self._as_parts != wants_parts(tree, sees_namespaces=False)
        self._sglang_as_parts = sglang_wants_parts(source, tree)
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self._reads_thinking = bool(_READS_THINKING.search(source))
        self._has_low_effort = "low_effort" in source and "truncate_history_thinking" in source
        self._template = SANDBOX.from_string(tree)
        # Jinja keeps the globals in a ChainMap, and copying that costs a tenth of a short chat.
        self._template.globals = {**self._template.globals, **special_tokens}

    def render(self, request: TextRequest, choices: Choices) -> Prompt:
        return self._as_sglang(request, choices) if choices.among(SGLANG) else self._as_vllm(request, choices)

    def _as_vllm(self, request: TextRequest, choices: Choices) -> Prompt:
        as_parts = self._as_parts != (self._old_vllm_differs and choices.among(VLLM_0_32))
        turns = conversation.build_conversation(
            request, choices, as_parts=as_parts, knows_developer=self._knows_developer
        )
        if self._reads_thinking:
            for turn in turns:
                if "reasoning" in turn and choices.among(REASONING_AS_THINKING):
                    turn["thinking"] = turn["reasoning"]
        variables = conversation.build_variables(request, choices)
        if not request.continue_final_message:
            return Prompt(self._run(request, turns, variables))
        if variables["add_generation_prompt"]:
            raise InvalidTextError("continue_final_message: needs add_generation_prompt to be false")
        _mark_end(turns[-1])
        before, mark, after = "".join(self._run(request, turns, variables)).rpartition(_CUT)
        if not mark:
            raise InvalidTextError(
                f"{request.place()}: the chat template does not print the message to continue"
            )
        return Prompt([before if after.startswith(" ") else before.rstrip()])

    def _as_sglang(self, request: TextRequest, choices: Choices) -> Prompt:
        turns, continuation = sglang_conversation.build_conversation(
            request, choices, as_parts=self._sglang_as_parts
        )
        if not turns:
            raise InvalidTextError(
                f"{request.place()}: SGLang needs one before the message that it continues"
            )
        given = conversation.own_variables(request.chat_template_kwargs or {})
        if reserved := given.keys() & {"tools", "add_generation_prompt"}:
            raise InvalidTextError(f"chat_template_kwargs: may not set {', '.join(sorted(reserved))}")
        if self._has_low_effort and given.get("reasoning_effort") == "low":
            given.setdefault("low_effort", True)
        variables = {"documents": None, **given, "tools": request.tools, "add_generation_prompt": True}
        try:
            return Prompt(self._run(request, turns, variables), continuation)
        except InvalidTextError:
            if not request.tools:
                raise
        # SGLang tries again with bare functions, which some templates expect.
        variables["tools"] = [tool["function"] for tool in request.tools]
        return Prompt(self._run(request, turns, variables), continuation)

    def _run(self, request: TextRequest, turns: list[Json], variables: Json) -> list[str]:
        context = self._template.new_context({**variables, "messages": turns})
        try:
            return take_output(self._template.root_render_func(context))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidTextError(
                f"{request.place()}: the chat template refused them: {error!s:.{_MAX_QUOTED_ERROR}}"
            ) from None


def _mark_end(turn: Json) -> None:
    """Mark where a message ends. The space after the mark shows whether the template strips that end."""
    if isinstance(turn["content"], str):
        turn["content"] += f"{_CUT} "
    elif texts := [part for part in turn["content"] if "text" in part]:
        texts[-1]["text"] += f"{_CUT} "


class ChatRenderer:
    """Renders one model's chats, each with the template that the engine would choose."""

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        self.sources = (
            files.chat_templates() if spec.chat_template is None else {"default": spec.chat_template}
        )
        sglang_source = spec.chat_template
        self._own_format = self._sglang_format = None
        if spec.chat_template is None:
            sglang_source = files.chat_templates(SGLANG).get("default")
            self._own_format, self._sglang_format = map(files.own_chat_format, (VLLM, SGLANG))
        self._code_shapes_tools = "def apply_chat_template" in files.code()
        self.sglang_encodes_again = files.sglang_takes_media()
        """SGLang decodes a chat's ids, and tokenizes that text as it would a completion's."""
        self._trusts_requests = spec.trust_request_chat_template
        self._special_tokens = files.special_tokens
        self._requested = lru_cache(maxsize=8)(self._compile)
        self._templates = {name: self._compile(source) for name, source in self.sources.items()}
        self._sglang_template = self._templates.get("default", "")
        if sglang_source is not None and sglang_source != self.sources.get("default"):
            self._sglang_template = self._compile(sglang_source)
        formats = (self._own_format, self._sglang_format, self._code_shapes_tools, self.sglang_encodes_again)
        self.essence = repr((self.sources, sglang_source, formats, sorted(self._special_tokens.items())))
        """All that the files and the settings decide about a chat's text."""

    @cached_property
    def traits(self) -> Traits:
        return find_traits(self.sources, self._own_format, lambda effort: self.sample("user", effort=effort))

    def render(
        self, request: TextRequest, choices: Choices | None = None, *, trusted: bool = False
    ) -> list[str]:
        """Return the chat's text in parts. With no `choices`, the first guess applies."""
        parts, continuation = self.prompt(request, choices or Choices(), trusted=trusted)
        return [*parts, continuation] if continuation else parts

    def prompt(self, request: TextRequest, choices: Choices, *, trusted: bool = False) -> Prompt:
        """Render a converted request. `trusted` lets it bring a template in any case."""
        is_sglang = choices.among(SGLANG)
        if own_format := self._sglang_format if is_sglang else self._own_format:
            raise EngineNeededError(
                f"{request.place()}: the engine renders them in the {own_format} format; {ENGINE_CAN}"
            )
        if request.tools and self._code_shapes_tools:
            raise EngineNeededError(
                f"tools: the model's own code renders them, and is not run here; {ENGINE_CAN}"
            )
        if request.chat_template:
            request.check_template_is_trusted(trusted or self._trusts_requests)
            template = self._templates.get(request.chat_template) or self._requested(request.chat_template)
            if isinstance(template, str):
                raise InvalidTextError(f"chat_template: {template}")
            return template.render(request, choices)
        has_tools = request.tools is not None or (request.chat_template_kwargs or {}).get("tools") is not None
        is_for_tools = has_tools and "tool_use" in self._templates and not is_sglang
        name = "tool_use" if is_for_tools else "default"
        template = self._sglang_template if is_sglang else self._templates.get(name, "")
        if isinstance(template, str):
            cause = (
                f"the model's {name} chat template is broken ({template})"
                if template
                else "there is no chat template"
            )
            raise InvalidTextError(
                f"{request.place()}: {cause}; use --model-setting MODEL:chat_template=FILE"
            )
        return template.render(request, choices)

    def sample(self, *roles: str, content: str = "x", effort: str | None = None) -> str:
        """Render a chat with these roles, or nothing if the template refuses it."""
        messages = [ChatMessage(role, content) for role in roles]
        try:
            return "".join(self.render(TextRequest(messages=messages, reasoning_effort=effort)))
        except InvalidTextError:
            return ""

    def _compile(self, source: str) -> ChatTemplate | str:
        """Return the template, or what is wrong with it. That matters only to the requests that use it."""
        try:
            return ChatTemplate(source, self._special_tokens)
        except (TemplateError, RecursionError, SyntaxError) as error:
            return f"{error!s:.{_MAX_QUOTED_ERROR}}" or type(error).__name__
