"""Tokenizes through an engine's HTTP routes."""

import asyncio
import time
from array import array
from typing import Annotated, Any, TypeVar

import httpx
import msgspec

from kvindex.errors import BusyError, InvalidTextError, NoTokenizerError, UnavailableError
from kvindex.masking import mask
from kvindex.tokenization.backend import (
    Api,
    Backend,
    Encoded,
    Ids,
    Job,
    Media,
    ModelInfo,
    ModelSpec,
    Rendering,
    SampleVerdict,
)
from kvindex.tokenization.profiles import ALL
from kvindex.tokenization.request import TextRequest, parse_request

TIMEOUT_SECONDS = 60
_RETRY_RENDER_SECONDS = 60
_ROUTE_IS_OFF = (401, 403, 404, 405, 501)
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

    prompt: str


class EngineRoutes:
    """The backend that asks a vLLM server: its render routes, or `/tokenize` where those are off."""

    name = "engine"

    def __init__(self, url: str, with_files: Backend) -> None:
        """Make a client. An engine does not tell its EOS ids, so `with_files` describes the model."""
        self._url = url = url.rstrip("/").removesuffix("/v1")
        self._shown = mask(url)
        timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=5)
        # vLLM closes idle connections after 5 s.
        self._http = httpx.AsyncClient(
            base_url=url,
            timeout=timeout,
            trust_env=False,
            limits=httpx.Limits(max_connections=100, keepalive_expiry=4),
        )
        self._with_files = with_files
        self._render_off_until = 0.0

    async def encode(self, spec: ModelSpec, job: Job) -> Encoded:
        request, fields = await asyncio.to_thread(_read, job.body, spec)
        if time.monotonic() >= self._render_off_until:
            is_chat = request.messages is not None
            response = await self._post(f"/v1/{'chat/' if is_chat else ''}completions/render", fields)
            if response.status_code not in _ROUTE_IS_OFF:
                return await asyncio.to_thread(
                    self._read_rendered, response, Api.CHAT if is_chat else Api.COMPLETIONS
                )
            # A 404 may also mean an unknown model. Then `/tokenize` says so too, and nothing is concluded.
            encoded = await self._tokenize(spec, request)
            self._render_off_until = time.monotonic() + _RETRY_RENDER_SECONDS
            return encoded
        return await self._tokenize(spec, request)

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        response = await self._post("/detokenize", {"model": spec.model, "tokens": ids.tolist()})
        return self._reply(response, _Detokenized).prompt

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        return await self._with_files.describe(spec)

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        return SampleVerdict()  # The engine is the reference.

    async def close(self) -> None:
        await self._http.aclose()

    async def _tokenize(self, spec: ModelSpec, request: TextRequest) -> Encoded:
        if request.has_media:
            raise InvalidTextError(
                f"messages: media hashes need the render routes; start {self._shown} with --enable-scale-out"
            )
        response = await self._post("/tokenize", {"model": spec.model, **_for_tokenize(request)})
        reply = await asyncio.to_thread(self._reply, response, _Tokenized)
        api = Api.COMPLETIONS if request.messages is None else Api.CHAT
        return Encoded([Rendering(ALL, [array("I", reply.tokens)])], api, max_model_len=reply.max_model_len)

    def _read_rendered(self, response: httpx.Response, api: Api) -> Encoded:
        is_list = response.content.lstrip().startswith(b"[")
        rendered = self._reply(response, tuple[_Rendered])[0] if is_list else self._reply(response, _Rendered)
        media = []
        if features := rendered.features:
            for modality, hashes in features.mm_hashes.items():
                places = features.mm_placeholders.get(modality, [])
                if len(places) != len(hashes):
                    raise UnavailableError(
                        f"the engine at {self._shown} gave media hashes without their places"
                    )
                media += [
                    Media(h, place.offset, place.length) for h, place in zip(hashes, places, strict=True)
                ]
        return Encoded([Rendering(ALL, [array("I", rendered.token_ids)], media)], api, is_truncated=True)

    async def _post(self, route: str, fields: dict[str, Any]) -> httpx.Response:
        headers = {"content-type": "application/json"}
        try:
            return await self._http.post(route, content=msgspec.json.encode(fields), headers=headers)
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"the engine at {self._shown} did not answer: {cause}") from None

    def _reply(self, response: httpx.Response, kind: type[_T]) -> _T:
        status = response.status_code
        if status != 200:
            errors = {400: InvalidTextError, 422: InvalidTextError, 404: NoTokenizerError, 429: BusyError}
            message = (
                f"the engine at {self._shown} answered {status}: {mask(_message(response), self._url):.500}"
            )
            raise errors.get(status, UnavailableError)(message)
        try:
            return msgspec.json.decode(response.content, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UnavailableError(f"{self._shown} does not answer as vLLM does: {error}") from None


def _read(body: bytes, spec: ModelSpec) -> tuple[TextRequest, dict[str, Any]]:
    request = parse_request(body)
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    for name in (*_NOT_FOR_THE_ENGINE, "messages" if request.messages is None else "prompt"):
        fields.pop(name, None)
    return request, fields | {"model": spec.model}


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


def _message(response: httpx.Response) -> str:
    try:
        reply = response.json()
        return str(reply.get("error", reply)["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return response.text
