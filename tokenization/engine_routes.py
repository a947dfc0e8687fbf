"""Tokenizes through an engine's HTTP routes."""

import asyncio
import re
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from kvindex.errors import (
    BusyError,
    EngineNeededError,
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    TooManyTokensError,
    UnavailableError,
)
from kvindex.tokenization import engine_requests as requests
from kvindex.tokenization.apis.fields import Json, TextRequest
from kvindex.tokenization.apis.kinds import tell_api
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import (
    ANY_LENGTH,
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
from kvindex.tokenization.engine_requests import RENDER_ROUTES, Sent, ToldTraits
from kvindex.tokenization.profiles import ALL, SGLANG, VLLM, VLLM_0_32, Profiles
from kvindex.tokenization.request import ambiguity
from kvindex.tokenization.served import Served

MEMORY_SECONDS = 60.0
"""How long what has been learned of an engine holds. One may restart unseen."""

_FILES_WAIT_SECONDS = 5.0
_IDS_START = re.compile(rb'"token(?:s|_ids)":\s*\[')
_LONG_REPLY_BYTES = 2**20
_MOST_PROMPTS_AT_ONCE = 16
_ROUTE_IS_OFF = (*LOCKED, 404, 405, 501)
_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_HARMONY_MARK = "<|channel|>"
_QUESTION = {"role": "user", "content": "Hi"}
_RENDER_CURE = "start vLLM with --enable-scale-out"

_T = TypeVar("_T")
_IdList = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class _Call(NamedTuple):
    """The model that is asked about, and how long the engine has for each answer."""

    spec: ModelSpec
    seconds: float
    max_tokens: int = ANY_LENGTH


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
    """Asks one engine: by vLLM's render routes, or by `/tokenize` where there are none."""

    def __init__(self, client: EngineClient, served: Served, with_files: Backend) -> None:
        self.client = client
        self.served = served
        self._with_files = with_files
        self._facts: dict[str, tuple[float, Any]] = {}
        """What has been learned of the engine, by name, and until when it holds."""

    @property
    def may_render(self) -> bool:
        return self._has_route(RENDER_ROUTES[Api.CHAT])

    def forget(self) -> None:
        """Drop what has been learned of the engine, since it may have restarted."""
        self._facts.clear()

    async def encode(self, spec: ModelSpec, job: Job, seconds: float) -> Encoded:
        """Ask for a request's ids. One that could be of two kinds is asked as both."""
        sent = await asyncio.to_thread(Sent.read, job.body)
        profiles = self.served.profiles_of_kind
        api, other_api = (job.api, None) if job.api else tell_api(sent.body, profiles)
        ask = partial(self._encode_as, _Call(spec, seconds, job.max_tokens), sent)
        try:
            encoded = await ask(api)
        except InvalidTextError as refusal:
            if other_api and not isinstance(refusal, EngineNeededError):
                with suppress(InvalidTextError):
                    return await ask(other_api)
            raise
        if other_api:
            with suppress(InvalidTextError):
                if (await ask(other_api)).renderings != encoded.renderings:
                    encoded.doubt = ambiguity(api, other_api)
        return encoded

    async def decode(self, spec: ModelSpec, ids: Ids, seconds: float) -> str:
        call, fields = _Call(spec, seconds), dict[str, Any](tokens=ids.tolist())
        if await self._profiles(call) & SGLANG:
            fields["skip_special_tokens"] = False
        reply = self._read(await self._post(call, "/detokenize", fields), _Detokenized)
        return reply.prompt or reply.text or ""

    async def ping(self, spec: ModelSpec, seconds: float) -> None:
        await self._post(_Call(spec, seconds), "/tokenize", {"prompt": "a"})

    async def _encode_as(self, call: _Call, sent: Sent, api: Api) -> Encoded:
        route = RENDER_ROUTES.get(api)
        if not route or not self._has_route(route):
            return await self._tokenize(call, sent, api)
        if encoded := await self._render(call, sent, api):
            return encoded
        # A 404 may also mean an unknown model. Then `/tokenize` says so too, and nothing is concluded.
        encoded = await self._tokenize(call, sent, api)
        self._note(route, False)
        return encoded

    # The render routes.

    def _has_route(self, route: str) -> bool:
        return self.served.kind != "sglang" and self._fact(route) is None

    async def _render(self, call: _Call, sent: Sent, api: Api) -> Encoded | None:
        """Return None if the route is off."""
        ours = await asyncio.to_thread(requests.preview, sent.body, api, VLLM)
        fields = sent.fields
        # Version 0.32 skips its own trial of the effort on this route, and always takes `none`.
        if api is Api.MESSAGES and sent.disables_thinking and await self._profiles(call) & VLLM_0_32:
            effort = await self._learn(self._disabled_effort, call)
            fields = fields if effort == "none" else sent.with_effort(effort)
        if isinstance(ours, TextRequest) and ours.has_media:
            fields = fields | {"mm_payload": "none"}
        reply = await self._post(call, RENDER_ROUTES[api], fields)
        if reply.status in _ROUTE_IS_OFF:
            return None
        if reply.status in (400, 422) and isinstance(ours, InvalidTextError):  # Ours names the field.
            raise InvalidTextError(f"{ours} ({self._refusal(reply)})")
        await _check_length(reply, call.max_tokens)
        rendering = await asyncio.to_thread(self._read_rendered, reply)
        doubt = ours.doubt if isinstance(ours, TextRequest) else None
        return Encoded([rendering], api, doubt, is_truncated=True)

    def _read_rendered(self, reply: Reply) -> Rendering:
        is_list = reply.body.lstrip().startswith(b"[")
        prompts = self._read(reply, list[_Rendered]) if is_list else [self._read(reply, _Rendered)]
        if not prompts:
            raise UnavailableError(f"the engine at {self.client.name} rendered no prompt")
        media = []
        if features := prompts[0].features:
            for modality, hashes in features.mm_hashes.items():
                places = features.mm_placeholders.get(modality, [])
                if len(places) != len(hashes):
                    raise UnavailableError(
                        f"the engine at {self.client.name} gave media hashes without their places"
                    )
                media += [
                    Media(h, place.offset, place.length) for h, place in zip(hashes, places, strict=True)
                ]
        return Rendering(ALL, [array("I", prompt.token_ids) for prompt in prompts], media)

    # `/tokenize`, which takes only a text or a chat.

    async def _tokenize(self, call: _Call, sent: Sent, api: Api) -> Encoded:
        profiles = await self._profiles(call)
        request, *others = await self._convert(call, sent, api, profiles)
        if request.has_media and profiles & VLLM:
            cure = _RENDER_CURE if api in RENDER_ROUTES else "there is none for embeddings"
            raise EngineNeededError(
                f"{request.place()}: media need a render route at {self.client.name}; {cure}"
            )
        prompts, max_model_len = await self._ids_of(call, sent, request, profiles)
        doubt = request.doubt or await self._doubt(call, sent, request, profiles)
        for other in others:
            with suppress(InvalidTextError):
                if not doubt and prompts != (await self._ids_of(call, sent, other, profiles))[0]:
                    doubt = f"the engine at {self.client.name} may convert the request in either of two ways"
            doubt = doubt or other.doubt
        if profiles & SGLANG:  # It truncates no request, and tells only its tokenizer's length.
            return Encoded([Rendering(ALL, prompts)], api, doubt, is_truncated=True)
        return Encoded([Rendering(ALL, prompts)], api, doubt, max_model_len=max_model_len)

    async def _convert(self, call: _Call, sent: Sent, api: Api, profiles: Profiles) -> list[TextRequest]:
        """Return the chats or completions that the request's own route may make of it."""
        convert = partial(requests.conversions, sent.body, api, profiles)
        made = await asyncio.to_thread(convert, Traits())
        if made[0].doubt and api in (Api.MESSAGES, Api.RESPONSES):
            made = await asyncio.to_thread(convert, await self._learn(self._traits, call))
        has_unused_tools = made[0].tools and requests.choice_of(sent.body).get("type") == "none"
        if has_unused_tools and profiles & VLLM and await self._learn(self._drops_unused_tools, call):
            for request in made:
                request.tools = None
        if profiles & SGLANG and api is Api.CHAT:
            # The body goes as it is, and the engine arranges its tools.
            made[0].doubt = next((r.doubt for r in made if r.doubt and not r.doubt.startswith("tools")), None)
            return made[:1]
        return made

    async def _ids_of(
        self, call: _Call, sent: Sent, request: TextRequest, profiles: Profiles
    ) -> tuple[list[Ids], int | None]:
        """Return each prompt's ids, and the model's length."""
        if request.input_ids is not None:
            return [array("I", request.input_ids)], None
        bodies = requests.for_tokenize(sent, request, profiles)
        try:
            replies = await self._tokenize_each(call, bodies)
        except InvalidTextError as refusal:
            if profiles & SGLANG or not (cut := requests.with_mistral_ids(bodies[0])):
                raise
            try:
                replies = await self._tokenize_each(call, [cut])
            except InvalidTextError:
                raise refusal from None
        return [array("I", reply.tokens) for reply in replies], replies[0].max_model_len

    async def _tokenize_each(self, call: _Call, bodies: Sequence[Json]) -> list[_Tokenized]:
        replies: list[_Tokenized] = []
        room = call.max_tokens
        for start in range(0, len(bodies), _MOST_PROMPTS_AT_ONCE):
            some = bodies[start : start + _MOST_PROMPTS_AT_ONCE]
            for reply in await asyncio.gather(*(self._post(call, "/tokenize", body) for body in some)):
                await _check_length(reply, room)
                replies.append(await asyncio.to_thread(self._read, reply, _Tokenized))
                room -= len(replies[-1].tokens)
        return replies

    async def _doubt(self, call: _Call, sent: Sent, request: TextRequest, profiles: Profiles) -> str | None:
        """Say why `/tokenize` may give other ids than the request's own route."""
        if request.messages is None or request.input_ids is not None:
            return None
        if profiles & SGLANG and (loss := requests.sglang_loss(request, profiles)):
            return loss
        cure = f"; {_RENDER_CURE}" if profiles & VLLM else ""
        skips_harmony = request.api is Api.RESPONSES or profiles & VLLM_0_32
        if skips_harmony and await self._learn(self._has_harmony, call):
            return f"{request.place()}: the engine's /tokenize does not render them in Harmony's format{cure}"
        field = requests.field_for_code(sent.body, request, profiles)
        if field and not await self._learn(self._uses_template, call):
            return f"{field}: the engine's /tokenize cannot be told that, and it may reach the prompt{cure}"
        return None

    # What is learned of the engine, each on first need.

    def _fact(self, name: str) -> Any:
        until, fact = self._facts.get(name, (0.0, None))
        return fact if time.monotonic() < until else None

    def _note(self, name: str, fact: object) -> None:
        self._facts[name] = time.monotonic() + MEMORY_SECONDS, fact

    async def _learn(self, find: Callable[[_Call], Awaitable[_T]], call: _Call) -> _T:
        fact: _T | None = self._fact(find.__name__)
        if fact is None:
            self._note(find.__name__, fact := await find(call))
        return fact

    async def _profiles(self, call: _Call) -> Profiles:
        """Return those that the engine may have, which are all of one kind."""
        served = self.served if self.served.version else await self._learn(self._identity, call)
        return served.profiles_of_version

    async def _identity(self, call: _Call) -> Served:
        """Ask an engine that nobody has inquired of for its kind. One that does not say is taken for vLLM."""
        kind = self.served.kind
        if kind != "sglang":
            match _loose_json(await self.client.ask("/version", None, call.seconds)):
                case {"version": str(version)}:
                    return self.served._replace(kind="vllm", version=version)
        if kind is None:
            match _loose_json(await self.client.ask("/v1/models", None, call.seconds)):
                case {"data": [{"owned_by": "sglang"}, *_]}:
                    kind = "sglang"
        return self.served._replace(kind=kind or "vllm")

    async def _traits(self, call: _Call) -> Traits:
        merges = await self._merges_system(call)
        if await self._profiles(call) & SGLANG:
            settled = () if merges is None else ("input",)
            return ToldTraits(sglang_merges_system=bool(merges), settled=settled)
        return ToldTraits(
            vllm_merges_system=bool(merges),
            disabled_effort=await self._learn(self._disabled_effort, call),
            settled=("thinking",) if merges is None else ("thinking", "messages"),
        )

    async def _merges_system(self, call: _Call) -> bool | None:
        """Tell whether system messages are moved to the top, by the engine's own count of such a request."""
        system = {"role": "system", "content": "Be brief."}
        inline = [system, _QUESTION, system, _QUESTION]
        if (in_place := await self._try_chat(call, {"messages": inline})) is None:
            return True
        count = await self._count(call, {"messages": inline})
        return None if count is None else count != len(in_place)

    async def _disabled_effort(self, call: _Call) -> str:
        """Find the effort that stands for disabled thinking: `none`, if the model takes it and heeds it."""
        chats = ({"messages": [_QUESTION], "reasoning_effort": each} for each in ("none", *_THINKING_EFFORTS))
        unthinking, *thinking = await asyncio.gather(*(self._try_chat(call, chat) for chat in chats))
        if unthinking and thinking[0] and len(unthinking) != len(thinking[0]):  # A server flag may fix it.
            count = await self._count(call, {"messages": [_QUESTION], "thinking": {"type": "disabled"}})
            if effort := {len(unthinking): "none", len(thinking[0]): "low"}.get(count or 0):
                return effort
        return "low" if unthinking is None or unthinking in thinking else "none"

    async def _drops_unused_tools(self, call: _Call) -> bool:
        """Tell whether vLLM runs with `--exclude-tools-when-tool-choice-none`."""
        bare = {"messages": [_QUESTION]}
        unused = {"tools": [{"name": "weigh", "input_schema": {}}], "tool_choice": {"type": "none"}}
        count = await self._count(call, bare | unused)
        return count is not None and count == await self._count(call, bare)

    async def _count(self, call: _Call, fields: Json) -> int | None:
        """Return the length of a Messages request, by a route that renders it just as the live one does."""
        match _loose_json(await self._post(call, "/v1/messages/count_tokens", fields)):
            case {"input_tokens": int(count)}:
                return count
        return None

    async def _has_harmony(self, call: _Call) -> bool:
        """Tell whether the vocabulary is gpt-oss's, by a token that only it has."""
        (reply,) = await self._tokenize_each(call, [{"prompt": _HARMONY_MARK, "add_special_tokens": False}])
        return len(reply.tokens) == 1

    async def _uses_template(self, call: _Call) -> bool | None:
        """Tell whether the engine renders a chat as the model's template does. None until that is read."""
        chat = {"messages": [_QUESTION]}
        ids = await self._try_chat(call, chat)
        try:
            async with asyncio.timeout(_FILES_WAIT_SECONDS):
                ours = await self._with_files.encode(call.spec, Job(msgspec.json.encode(chat), Api.CHAT))
        except TimeoutError:
            return None
        except TokenizationError:
            return False
        return any(rendering.prompts == [ids] for rendering in ours.renderings)

    async def _try_chat(self, call: _Call, fields: Json) -> "Ids | None":
        """Return the ids of a trial chat, or None if the engine refuses it."""
        try:
            return (await self._encode_as(call, Sent.read(msgspec.json.encode(fields)), Api.CHAT)).ids
        except InvalidTextError:
            return None

    # One call.

    async def _post(self, call: _Call, route: str, fields: Json) -> Reply:
        model = next(iter(self.served.names), call.spec.model)
        return await self.client.ask(route, fields | {"model": model}, call.seconds)

    def _read(self, reply: Reply, kind: type[_T]) -> _T:
        engine = f"the engine at {self.client.name}"
        if reply.status in LOCKED:
            raise UnavailableError(f"{engine} is locked: {self.client.locked}")
        if reply.status != 200:
            errors = {400: InvalidTextError, 422: InvalidTextError, 404: NoTokenizerError, 429: BusyError}
            raise errors.get(reply.status, UnavailableError)(self._refusal(reply))
        try:
            return msgspec.json.decode(reply.body, type=kind)
        except (ValueError, RecursionError) as error:
            raise UnavailableError(f"{engine} does not answer as vLLM does: {error}") from None

    def _refusal(self, reply: Reply) -> str:
        cause = self.client.hide_secrets(_message(reply.body))
        return f"the engine at {self.client.name} answered {reply.status}: {cause:.500}"


async def _check_length(reply: Reply, max_tokens: int) -> None:
    """Refuse a reply with too many ids before it is decoded, which takes ten times its size."""

    def count(body: bytes) -> int:
        starts = (match.end() for match in _IDS_START.finditer(body))
        return sum(body.count(b",", start, body.find(b"]", start)) for start in starts)

    is_long = reply.status == 200 and len(reply.body) > max(max_tokens, _LONG_REPLY_BYTES)
    if is_long and await asyncio.to_thread(count, reply.body) > max_tokens:
        raise TooManyTokensError


def _loose_json(reply: Reply) -> object:
    try:
        return msgspec.json.decode(reply.body) if reply.status == 200 else None
    except (ValueError, RecursionError):
        return None


def _message(body: bytes) -> str:
    try:
        reply = msgspec.json.decode(body)
        return str(reply.get("error", reply)["message"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return body.decode(errors="replace")
