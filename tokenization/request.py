"""Reads a request's body, of any kind, as the chat or completion that an engine makes of it."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.anthropic import read_messages
from kvindex.tokenization.apis.fields import Body, TextRequest
from kvindex.tokenization.apis.kinds import tell_api
from kvindex.tokenization.apis.openai import read_chat, read_completion, read_embeddings
from kvindex.tokenization.apis.responses import read_responses
from kvindex.tokenization.apis.sglang_anthropic import read_sglang_messages
from kvindex.tokenization.apis.sglang_responses import read_sglang_responses
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import Api
from kvindex.tokenization.profiles import ALL, SGLANG, Choices, Profiles

_Reader: TypeAlias = Callable[[Body, Choices, Traits], TextRequest]

_READERS: dict[Api, _Reader] = {
    Api.CHAT: read_chat,
    Api.COMPLETIONS: read_completion,
    Api.EMBEDDINGS: read_embeddings,
    Api.RESPONSES: read_responses,
    Api.MESSAGES: read_messages,
}
_SGLANG_READERS: dict[Api, _Reader] = {
    Api.RESPONSES: read_sglang_responses,
    Api.MESSAGES: read_sglang_messages,
}
_DECODER = msgspec.json.Decoder(Body)
_USUAL_TRAITS = Traits()


def parse_request(body: bytes, api: Api | None = None, profiles: Profiles = ALL) -> TextRequest:
    """Read a body without the model's files, as the first of these profiles that takes it would.

    The result has a `doubt` where those files would matter. Raises InvalidTextError if none takes it.
    """
    fields, refusal = decode_body(body), None
    api = api or tell_api(fields, profiles)[0]
    while True:
        choices = Choices(profiles)
        try:
            return convert(fields, api, choices, _USUAL_TRAITS)
        except InvalidTextError as error:
            refusal = refusal or error
            if not (profiles := profiles & ~choices.profiles):
                raise refusal from None


def decode_body(body: bytes) -> Body:
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidTextError(describe_decode_error(error)) from None


def convert(body: Body, api: Api, choices: Choices, traits: Traits) -> TextRequest:
    """Return the chat or completion that an engine makes of a body on this route. Changes nothing."""
    readers = _SGLANG_READERS if api in _SGLANG_READERS and choices.among(SGLANG) else _READERS
    request = readers[api](body, choices, traits)
    request.api, request.sent = api, body
    if traits.sglang_rewrites_thinking and (field := _thinking_field(body)) and choices.among(SGLANG):
        request.doubt = f"{field}: SGLang may rewrite it for this family of models"
    if request.messages == []:
        raise InvalidTextError(f"{request.place()}: there is no message with any content")
    return request


def _thinking_field(body: Body) -> str | None:
    if (body.chat_template_kwargs or {}).keys() & {"enable_thinking", "reasoning_effort", "thinking_mode"}:
        return "chat_template_kwargs"
    fields = ("reasoning_effort", "reasoning", "thinking", "output_config")
    return next((field for field in fields if getattr(body, field) is not None), None)


def describe_decode_error(error: Exception) -> str:
    """Put the field first.

    >>> describe_decode_error(ValueError("Expected `str`, got `int` - at `$.messages[0].role`"))
    'messages[0].role: Expected `str`, got `int`'
    """
    problem, _, place = str(error).partition(" - at `$")
    return f"{place.strip('.`') or 'body'}: {problem}"


def ambiguity(api: Api, other: Api) -> str:
    return f"body: it was read as {api}, but gets other ids as {other}; give ?api={api} or ?api={other}"
