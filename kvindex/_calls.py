"""The clients' methods, without I/O: each says what to send, and how to read the reply.

`blocking` and `awaiting` make such a function into a method of a client, so each signature is written once.
"""

import inspect
import math
import re
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from numbers import Real
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

import msgspec

from kvindex._bodies import PACKED, as_json, pack
from kvindex._results import Claim, Feedback, Pick, Tokenized, decode
from kvindex.errors import DeadlineError, RefusedError, SettingError
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.scoring.types import Ranking

DEFAULT_TIMEOUT = 30.0

Body: TypeAlias = Mapping[str, Any]
Headers: TypeAlias = Mapping[str, str]
_T = TypeVar("_T")
_P = ParamSpec("_P")
_F = TypeVar("_F", bound=Callable[..., Any])

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[\t -~\x80-\xff]*", re.ASCII)
_OWN_HEADERS = "content-type", "content-length", "transfer-encoding"
_URL_SAFE = re.compile(r"\.*[\w~-][\w.~-]{0,255}", re.ASCII)
_ABOUT_PACKED_IDS = re.compile(r"^(input(?=: )|body(?=: more than \d+ tokens))")


class _Problem(msgspec.Struct):
    """The inside of a refusal."""

    code: str
    message: str


class _Refusal(msgspec.Struct):
    """The body of a reply with an error's status."""

    error: _Problem


class _Pods(msgspec.Struct):
    """The reply of `GET /v1/pods`."""

    pods: list[PodStatus]


@dataclass(slots=True, repr=False)
class Call(Generic[_T]):
    """One request, and the way to its result. Header names are in lower case."""

    method: str
    path: str
    decode: Callable[[bytes], _T]
    timeout: float | None
    headers: dict[bytes, bytes] = field(default_factory=dict)
    query: dict[str, Any] = field(default_factory=dict)
    content: bytes = b""
    packed_field: str | None = None
    if_unavailable: _T | None = None
    """The result for a 503, if that is an answer and no failure."""

    def seconds(self, default: float) -> float:
        """Return how long the call may take. Raises DeadlineError if it has no time at all."""
        seconds = default if self.timeout is None else as_seconds(self.timeout)
        if seconds <= 0:
            raise DeadlineError(f"the call has no time: its timeout is {seconds:g} s")
        return seconds

    def read(self, status: int, content: bytes, retry_after: str | None) -> _T:
        """Return the result, or raise RefusedError. Raises ValueError if the reply is not kvindex's."""
        try:
            if 200 <= status < 300:
                return self.decode(content)
            problem = decode(content, _Refusal).error
        except (TypeError, RecursionError) as error:
            raise ValueError from error
        if status == 503 and self.if_unavailable is not None:
            return self.if_unavailable
        message, pause = problem.message, None
        if self.packed_field:  # The service cannot know which field the ids came from.
            message = _ABOUT_PACKED_IDS.sub(self.packed_field, message)
        if retry_after and re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after):
            pause = float(retry_after)
        raise RefusedError(message, code=problem.code, status=status, retry_after=pause)


def as_seconds(timeout: object) -> float:
    """Check a timeout. None and infinity become a time that no call reaches, but that a socket accepts."""
    if timeout is None:
        timeout = math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or timeout != timeout:
        raise SettingError("timeout needs a number of seconds")
    return min(float(timeout), 2e6)


def as_default_seconds(timeout: object) -> float:
    """Check a client's own timeout. With 0, which can mean no limit elsewhere, every call would fail."""
    if (seconds := as_seconds(timeout)) <= 0:
        raise SettingError("timeout must be above 0; for no limit, give None")
    return seconds


def _bad_request(message: str) -> RefusedError:
    return RefusedError(message, code="bad_request", status=400)


def _checked(headers: Headers | None) -> dict[bytes, bytes]:
    if headers is None:
        return {}
    with suppress(AttributeError, TypeError):
        if all(_HEADER.fullmatch("\n".join(pair)) for pair in headers.items()):
            pairs = ((name.lower(), value.strip(" \t")) for name, value in headers.items())
            return {name.encode(): text.encode("latin-1") for name, text in pairs if name not in _OWN_HEADERS}
    raise _bad_request("headers: must be a dict of strings that HTTP allows")


def _post(
    path: str,
    kind: type[_T],
    body: Body,
    timeout: float | None,
    headers: Headers | None,
    api: str | None = None,
    *,
    has_prompt: bool = True,
) -> Call[_T]:
    if not isinstance(body, Mapping):
        raise _bad_request(f"body: must be a dict, not {type(body).__name__}")
    call = Call("POST", path, partial(decode, kind=kind), timeout, _checked(headers))
    try:
        if packed := has_prompt and pack(body, api):
            call.content, call.packed_field, api = packed
        else:
            call.content = as_json(body)
    except (TypeError, ValueError, RecursionError) as error:
        raise _bad_request(f"body: {error}") from None
    call.headers[b"content-type"] = PACKED.encode() if packed else b"application/json"
    if api is not None:
        call.query["api"] = str(api)
    return call


class _AboutPrompt(Protocol[_T]):
    """The signature of the calls that take a score request."""

    def __call__(
        self,
        body: Body,
        *,
        api: str | None = None,
        timeout: float | None = None,
        headers: Headers | None = None,
    ) -> Call[_T]: ...


def _about_prompt(name: str, path: str, kind: type[_T], summary: str) -> _AboutPrompt[_T]:
    def make(
        body: Body, *, api: str | None = None, timeout: float | None = None, headers: Headers | None = None
    ) -> Call[_T]:
        return _post(path, kind, body, timeout, headers, api)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"{summary}, as `POST {path}` does. `api` names the body's kind, such as chat."
    return make


score = _about_prompt("score", "/v1/score", Ranking, "Rank the pods by how much of the prompt they hold")
route = _about_prompt("route", "/v1/route", Pick, "Pick a pod by its cache and its load, and claim it")
claim = _about_prompt("claim", "/v1/claims", Claim, "Say that the request was sent to the body's `pod`")
explain = _about_prompt("explain", "/v1/explain", Explanation, "Tell where each pod's match ends, and why")
tokenize = _about_prompt("tokenize", "/v1/tokenize", Tokenized, "Give the token ids that a score would use")


def release(claim_id: str, *, timeout: float | None = None, headers: Headers | None = None) -> Call[None]:
    """End a claim, since its request is over. An id that is unknown or has ended is no error."""
    if not isinstance(claim_id, str):
        raise _bad_request(f"claim_id: must be a string, not {type(claim_id).__name__}")

    def check(content: bytes) -> None:
        decode(content, dict)

    # Any other text is no claim's id, and in a URL it could name another route.
    name = claim_id if _URL_SAFE.fullmatch(claim_id) else "unknown"
    return Call("DELETE", f"/v1/claims/{name}", check, timeout, _checked(headers))


def feedback(body: Body, *, timeout: float | None = None, headers: Headers | None = None) -> Call[Feedback]:
    """Check a prediction against the engine's own count, as `POST /v1/feedback` does."""
    return _post("/v1/feedback", Feedback, body, timeout, headers, has_prompt=False)


def pods(*, timeout: float | None = None) -> Call[list[PodStatus]]:
    """List the state of each rank of each pod, as `GET /v1/pods` does."""
    return Call("GET", "/v1/pods", lambda content: decode(content, _Pods).pods, timeout)


def overview(*, since: float | None = None, timeout: float | None = None) -> Call[dict[str, Any]]:
    """Give the doctor's findings of the last `since` seconds, as the JSON of `GET /v1/overview`."""
    if since is not None and not (isinstance(since, int | float) and 0 <= since < math.inf):
        raise _bad_request("since: must be a number of seconds, 0 or more")
    query = {} if since is None else {"since": float(since)}
    return Call("GET", "/v1/overview", partial(decode, kind=dict), timeout, query=query)


def ready(*, timeout: float | None = None) -> Call[bool]:
    """Tell whether the store can answer and the first catch-up is over, as `GET /readyz` does."""
    return Call(
        "GET", "/readyz", lambda content: "status" in decode(content, dict), timeout, if_unavailable=False
    )


def blocking(make: Callable[_P, Call[_T]]) -> Callable[Concatenate[Any, _P], _T]:
    """Return the method that makes this call and hands it to its client's `_send`."""

    def method(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        result: _T = self._send(make(*arguments, **options))
        return result

    return _described_as(make, method)


def awaiting(make: Callable[_P, Call[_T]]) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """Do the same for a client whose `_send` is a coroutine."""

    async def method(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        result: _T = await self._send(make(*arguments, **options))
        return result

    return _described_as(make, method)


def _described_as(make: Callable[..., Any], method: _F) -> _F:
    """Let `help` and mocks see the call's own name, text and parameters."""
    wraps(make)(method)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = inspect.Signature([own, *inspect.signature(make).parameters.values()])
    return method


class AsyncCalls:
    """The methods that AsyncClient and Embedded share."""

    score = awaiting(score)
    route = awaiting(route)
    claim = awaiting(claim)
    release = awaiting(release)
    feedback = awaiting(feedback)
    explain = awaiting(explain)
    tokenize = awaiting(tokenize)
    pods = awaiting(pods)
    overview = awaiting(overview)
    ready = awaiting(ready)
