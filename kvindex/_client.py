"""The clients of a running service: one that blocks, and one for asyncio."""

import re
import ssl
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import httpx

from kvindex import _calls
from kvindex._calls import DEFAULT_TIMEOUT, AsyncCalls, Call, as_default_seconds, blocking
from kvindex._connections import AsyncConnections, BlockingConnections
from kvindex.errors import DeadlineError, RefusedError, SettingError, UnreachableError
from kvindex.masking import mask
from kvindex.tls import accept_private_authorities

_T = TypeVar("_T")
_LEAST_SECRET = 6
"""A shorter secret is not looked for in messages, where it would match parts of ordinary words."""


class _Service:
    """A service's address and credentials. It writes the requests, and translates replies and failures.

    The requests go straight to a transport. An httpx client would add cookies and log each URL.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        address = _parse_url(url)
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch("[!-~]+", api_key)):
            raise SettingError("an API key holds only printable ASCII characters, and no spaces")
        self.timeout = as_default_seconds(timeout)
        self.is_closed = False
        self._base = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.name = mask(self._base)
        login = b64encode(f"{address.username}:{address.password}".encode()).decode()
        credential = f"Basic {login}" if address.userinfo else api_key and f"Bearer {api_key}"
        self._headers = {b"authorization": credential.encode()} if credential else {}
        secrets = api_key, address.password or address.username, login
        self._secrets = [each for each in secrets if each and len(each) >= _LEAST_SECRET]
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if address.scheme == "https":  # Loading the system's certificates is slow.
            self.tls = accept_private_authorities(ssl.create_default_context())

    def request(self, call: Call[Any]) -> httpx.Request:
        if self.is_closed:
            raise UnreachableError(f"cannot ask {self.name}: the client is closed")
        url = httpx.URL(self._base + call.path, params=call.query or None)
        return httpx.Request(call.method, url, headers=self._headers | call.headers, content=call.content)

    @contextmanager
    def translating(self, seconds: float) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, httpx.TimeoutException):
            raise DeadlineError(f"{self.name} did not answer in {seconds:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            cause = mask(str(error) or type(error).__name__, *self._secrets)
            raise UnreachableError(f"cannot ask {self.name}: {cause:.300}") from None

    def result(self, call: Call[_T], response: httpx.Response) -> _T:
        status = response.status_code
        try:
            return call.read(status, response.content, response.headers.get("retry-after"))
        except ValueError:
            raise UnreachableError(f"{self.name} answered {status}, but not as kvindex does") from None
        except RefusedError as error:
            error.args = (mask(error.message, *self._secrets),)
            raise


def _parse_url(url: str) -> httpx.URL:
    """Read a service's URL. The parser's own complaints may quote a piece of a password."""
    try:
        text = str(url)
        address = httpx.URL(text if "://" in text else f"http://{text}")
        is_sound = address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        is_sound = False
    if not (is_sound and isinstance(url, str | httpx.URL)) or re.search("[?#]", text) or "@" in address.path:
        raise SettingError("the service's url is not of the form http://HOST:PORT")
    return address


class Client:
    """Asks a running service, and blocks until it has answered. Threads may share one.

    `timeout` is the most seconds that a whole call may take, unless the call has a `timeout` of its own.
    A call raises RefusedError, UnreachableError or DeadlineError, and is never sent twice.
    """

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self._service = _Service(url, api_key, timeout)
        self._connections = BlockingConnections(self._service.tls)

    score = blocking(_calls.score)
    route = blocking(_calls.route)
    claim = blocking(_calls.claim)
    release = blocking(_calls.release)
    feedback = blocking(_calls.feedback)
    explain = blocking(_calls.explain)
    tokenize = blocking(_calls.tokenize)
    pods = blocking(_calls.pods)
    overview = blocking(_calls.overview)
    ready = blocking(_calls.ready)

    def close(self) -> None:
        """Close the connections. Claims stay as they are."""
        self._service.is_closed = True
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._service.name!r})"

    def _send(self, call: Call[_T]) -> _T:
        service = self._service
        with service.translating(seconds := call.seconds(service.timeout)):
            response = self._connections.fetch(service.request(call), seconds)
        return service.result(call, response)


class AsyncClient(AsyncCalls):
    """A Client whose methods are coroutines. The tasks of one event loop may share one."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self._service = _Service(url, api_key, timeout)
        self._connections = AsyncConnections(self._service.tls)

    async def aclose(self) -> None:
        """Close the connections. Claims stay as they are."""
        self._service.is_closed = True
        await self._connections.aclose()

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"AsyncClient({self._service.name!r})"

    async def _send(self, call: Call[_T]) -> _T:
        service = self._service
        with service.translating(seconds := call.seconds(service.timeout)):
            response = await self._connections.fetch(service.request(call), seconds)
        return service.result(call, response)
