"""Chooses a model's chat template, and runs it in the Jinja environment that templates are written for."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvindex.errors import EngineNeededError, InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN, ModelSpec
from kvindex.tokenization.chat.content_format import wants_parts
from kvindex.tokenization.chat.conversation import Turn, build_conversation, build_tools
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.request import ChatMessage, TextRequest

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])
_CUT = "<kvindex-continue-here>"
_MAX_QUOTED_ERROR = 300


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks the assistant's text for training. To us it is only a scope."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a short cut for the commonest attributes."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read an attribute. `message.role` and `loop.first` are most of the work, and need no checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter escapes HTML and sorts keys, which would change the tokens."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """One compiled chat template, with the shape of messages that it expects."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Compile the source. Raises jinja2.TemplateError if it is not a template."""
        tree = SANDBOX.parse(source)
        self._as_parts = wants_parts(tree)
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self._template = SANDBOX.from_string(tree)
        self._special_tokens = special_tokens

    def render(self, request: TextRequest) -> list[str]:
        """Return the text in parts. Joining them would copy it all, as wide as its widest character."""
        turns = build_conversation(
            request.messages or [], as_parts=self._as_parts, knows_developer=self._knows_developer
        )
        variables = {**self._special_tokens, **_variables(request), "messages": turns}
        if request.continue_final_message:
            if variables["add_generation_prompt"]:
                raise InvalidTextError("continue_final_message: needs add_generation_prompt to be false")
            _mark_end(turns[-1])
        try:
            parts = list(self._template.generate(variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidTextError(
                f"messages: the chat template refused them: {error!s:.{_MAX_QUOTED_ERROR}}"
            ) from None
        return [_cut_at_mark("".join(parts))] if request.continue_final_message else parts


def _variables(request: TextRequest) -> dict[str, Any]:
    given = request.template_variables
    if reserved := given.keys() & {"messages", "chat_template", "tokenize"}:
        raise InvalidTextError(f"chat_template_kwargs: may not set {', '.join(sorted(reserved))}")
    variables = {"tools": None, "documents": None} | {
        name: value for name, value in given.items() if value not in (None, "auto")
    }
    variables["add_generation_prompt"] = request.adds_generation_prompt
    if request.tools is not None and "tools" not in given:
        variables["tools"] = build_tools(request.tools)
    return variables


def _mark_end(turn: Turn) -> None:
    """Mark where a message ends. The space after the mark shows whether the template strips that end."""
    if isinstance(turn["content"], str):
        turn["content"] += f"{_CUT} "
    elif turn["content"]:
        turn["content"][-1]["text"] += f"{_CUT} "


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CUT)
    if not mark:
        raise InvalidTextError("continue_final_message: the chat template does not print the final message")
    return before if after.startswith(" ") else before.rstrip()


class ChatRenderer:
    """Renders one model's chats, each with the template that vLLM would choose."""

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        self.sources = (
            files.chat_templates() if spec.chat_template is None else {"default": spec.chat_template}
        )
        self._own_format = files.own_chat_format() if spec.chat_template is None else None
        self._code_shapes_tools = "def apply_chat_template" in files.code()
        self._trusts_requests = spec.trust_request_chat_template
        self._compile = lru_cache(maxsize=8)(lambda source: ChatTemplate(source, files.special_tokens))
        try:
            self._templates = {name: self._compile(source) for name, source in self.sources.items()}
        except TemplateError as error:
            raise NoTokenizerError(f"its chat template is broken: {error}") from None

    def render(self, request: TextRequest, *, trusted: bool = False) -> list[str]:
        """Return the chat's text in parts. `trusted` lets the request bring a template in any case."""
        if self._own_format:
            raise EngineNeededError(
                f"messages: vLLM renders them in the {self._own_format} format; {ENGINE_CAN}"
            )
        if request.tools and self._code_shapes_tools:
            raise EngineNeededError(
                f"tools: the model's own code renders them, and is not run here; {ENGINE_CAN}"
            )
        if request.chat_template:
            request.check_template_is_trusted(trusted or self._trusts_requests)
            return self._requested(request.chat_template).render(request)
        name = "tool_use" if request.tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidTextError(
                "messages: there is no chat template; use --model-setting MODEL:chat_template=FILE"
            )
        return self._templates[name].render(request)

    def sample(self, *roles: str, content: str = "x") -> str:
        """Render a chat with these roles, or nothing if the template refuses it."""
        try:
            return "".join(self.render(TextRequest(messages=[ChatMessage(role, content) for role in roles])))
        except InvalidTextError:
            return ""

    def _requested(self, source: str) -> ChatTemplate:
        try:
            return self._compile(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InvalidTextError(f"chat_template: {error}") from None
