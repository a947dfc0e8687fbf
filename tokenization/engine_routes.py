"""Tokenizes through an engine's HTTP routes."""

import asyncio
import time
from array import array
from typing import Annotated, Any, TypeVar

import msgspec

from kvindex.errors import BusyError, EngineNeededError, InvalidTextError, NoTokenizerError, UnavailableError
from kvindex.tokenization.backend import (
    Api,
    Backend,
    Encoded,
    Ids,
    Job,
    Media,
    ModelSpec,
    Rendering,
)
from kvindex.tokenization.engine_client import LOCKED, EngineClient, Reply
from kvindex.tokenization.profiles import ALL
from kvindex.tokenization.request import TextRequest, parse_request
from kvindex.tokenization.served import Served

_RETRY_RENDER_SECONDS = 60
_ROUTE_IS_OFF = (*LOCKED, 404, 405, 501)
_NOT_FOR_THE_ENGINE = (
    *("token_ids", "pods", "limit", "lora", "mm_items", "return_token_ids"),
    *("stream", "stream_options"),
)

_T = TypeVar("_T")
_IdList = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class _Placeholder(msgspec.Struct):
    """The tokens that stand for one media item."""

    offset: int
    length: int


class _Features(msgspec.Struct):
    """A prompt's media, by modality."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _Rendered(msgspec.Struct):
    """The reply of a render route."""

    token_ids: _IdList
    features: _Features | None = None


class _Tokenized(msgspec.Struct):
    """The reply of `/tokenize`."""

    tokens: _IdList
    max_model_len: int | None = None


class _Detokenized(msgspec.Struct):
    """The reply of `/detokenize`."""

    prompt: str | None = None
    text: str | None = None


class EngineRoutes:
    """Asks one engine: by its render routes, or by `/tokenize` where those are off."""

    def __init__(self, client: EngineClient, served: Served, with_files: Backend) -> None:
        self.client = client
        self.served = served
        self._with_files = with_files
        self._render_off_until = 0.0

    @property
    def may_render(self) -> bool:
        return self.served.kind != "sglang" and time.monotonic() >= self._render_off_until

    def forget(self) -> None:
        """Drop what has been learned of the engine, since it may have restarted."""
        self._render_off_until = 0.0

    async def encode(self, spec: ModelSpec, job: Job, seconds: float) -> Encoded:
        request, fields = await asyncio.to_thread(_read, job.body)
        if self.may_render:
            is_chat = request.messages is not None
            reply = await self._post(
                spec, f"/v1/{'chat/' if is_chat else ''}completions/render", fields, seconds
            )
            if reply.status not in _ROUTE_IS_OFF:
                return await asyncio.to_thread(
                    self._read_rendered, reply, Api.CHAT if is_chat else Api.COMPLETIONS
                )
            # A 404 may also mean an unknown model. Then `/tokenize` says so too, and nothing is concluded.
            encoded = await self._tokenize(spec, request, seconds)
            self._render_off_until = time.monotonic() + _RETRY_RENDER_SECONDS
            return encoded
        return await self._tokenize(spec, request, seconds)

    async def decode(self, spec: ModelSpec, ids: Ids, seconds: float) -> str:
        fields: dict[str, Any] = {"tokens": ids.tolist()}
        if self.served.kind == "sglang":
            fields["skip_special_tokens"] = False
        reply = self._read(await self._post(spec, "/detokenize", fields, seconds), _Detokenized)
        return reply.prompt or reply.text or ""

    async def ping(self, spec: ModelSpec, seconds: float) -> None:
        await self._post(spec, "/tokenize", {"prompt": "a"}, seconds)

    async def _tokenize(self, spec: ModelSpec, request: TextRequest, seconds: float) -> Encoded:
        if request.has_media:
            raise EngineNeededError(
                f"messages: media need the render routes; start {self.client.name} with --enable-scale-out"
            )
        reply = await self._post(spec, "/tokenize", _for_tokenize(request), seconds)
        tokenized = await asyncio.to_thread(self._read, reply, _Tokenized)
        api = Api.COMPLETIONS if request.messages is None else Api.CHAT
        return Encoded(
            [Rendering(ALL, [array("I", tokenized.tokens)])], api, max_model_len=tokenized.max_model_len
        )

    def _read_rendered(self, reply: Reply, api: Api) -> Encoded:
        is_list = reply.body.lstrip().startswith(b"[")
        rendered = self._read(reply, tuple[_Rendered])[0] if is_list else self._read(reply, _Rendered)
        media = []
        if features := rendered.features:
            for modality, hashes in features.mm_hashes.items():
                places = features.mm_placeholders.get(modality, [])
                if len(places) != len(hashes):
                    raise UnavailableError(
                        f"the engine at {self.client.name} gave media hashes without their places"
                    )
                media += [
                    Media(h, place.offset, place.length) for h, place in zip(hashes, places, strict=True)
                ]
        return Encoded([Rendering(ALL, [array("I", rendered.token_ids)], media)], api, is_truncated=True)

    async def _post(self, spec: ModelSpec, route: str, fields: dict[str, Any], seconds: float) -> Reply:
        model = next(iter(self.served.names), spec.model)
        return await self.client.ask(route, fields | {"model": model}, seconds)

    def _read(self, reply: Reply, kind: type[_T]) -> _T:
        engine = f"the engine at {self.client.name}"
        if reply.status in LOCKED:
            raise UnavailableError(f"{engine} is locked: {self.client.locked}")
        if reply.status != 200:
            errors = {400: InvalidTextError, 422: InvalidTextError, 404: NoTokenizerError, 429: BusyError}
            cause = self.client.hide_secrets(_message(reply.body))
            raise errors.get(reply.status, UnavailableError)(
                f"{engine} answered {reply.status}: {cause:.500}"
            )
        try:
            return msgspec.json.decode(reply.body, type=kind)
        except (ValueError, RecursionError) as error:
            raise UnavailableError(f"{engine} does not answer as vLLM does: {error}") from None


def _read(body: bytes) -> tuple[TextRequest, dict[str, Any]]:
    request = parse_request(body)
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    for name in (*_NOT_FOR_THE_ENGINE, "messages" if request.messages is None else "prompt"):
        fields.pop(name, None)
    return request, fields


def _for_tokenize(request: TextRequest) -> dict[str, Any]:
    """Build a body for `/tokenize`. The fields that it does not read go in as template variables."""
    if request.messages is None:
        return {"prompt": request.text, "add_special_tokens": request.adds_special_tokens}
    return {
        "messages": [
            msgspec.structs.replace(m, reasoning=m.thought, reasoning_content=None) for m in request.messages
        ],
        "tools": request.tools,
        "chat_template": request.chat_template,
        "chat_template_kwargs": request.template_variables,
        "add_generation_prompt": request.adds_generation_prompt,
        "continue_final_message": bool(request.continue_final_message),
        "add_special_tokens": request.adds_special_tokens,
    }


def _message(body: bytes) -> str:
    try:
        reply = msgspec.json.decode(body)
        return str(reply.get("error", reply)["message"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return body.decode(errors="replace")
