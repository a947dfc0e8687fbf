"""Applies one chat template to a request."""

from collections.abc import Mapping
from typing import Any

from kvindex.errors import InvalidTextError
from kvindex.tokenization.chat.content_format import wants_parts
from kvindex.tokenization.chat.conversation import Turn, build_conversation, build_tools
from kvindex.tokenization.chat.sandbox import SANDBOX
from kvindex.tokenization.request import TextRequest

_CUT = "<kvindex-continue-here>"
_MAX_QUOTED_ERROR = 300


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
