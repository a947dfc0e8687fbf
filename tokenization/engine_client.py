"""One engine's HTTP address: every call to it, and what those calls have shown of its health."""

import asyncio
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
import msgspec

from kvindex.errors import UnavailableError
from kvindex.masking import mask
from kvindex.tls import accept_private_authorities

CONNECT_SECONDS = 2.0
MAX_REPLY_BYTES = 256 * 2**20
"""An engine that ignores `mm_payload` sends its images' tensors along."""
LOCKED = (401, 403)

_AWAY = (408, 502, 503, 504)
# httpx would load every root certificate for each client, and a fleet's pods need none.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Reply(NamedTuple):
    """An engine's answer. Its body is empty if it was too large."""

    status: int
    body: bytes


def name_of(url: str) -> str:
    """Return the HOST:PORT of a URL.

    >>> name_of("https://me:secret@Engine/prefix"), name_of("http://[::1]:8000")
    ('engine:443', '[::1]:8000')
    """
    address = httpx.URL(url)
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{host}:{address.port or (443 if address.scheme == 'https' else 80)}"


def split_login(url: str) -> tuple[str, tuple[str, str] | None]:
    """Part a URL from its login. httpx logs each URL whole, and an embedding program's log is not masked.

    >>> split_login("http://me:a%2Fb@engine:8000")
    ('http://engine:8000', ('me', 'a/b'))
    """
    address = httpx.URL(url)
    login = (address.username, address.password) if address.userinfo else None
    return str(address.copy_with(userinfo=b"")), login


class EngineClient:
    """A client of one address. It follows no redirect and uses no proxy, so the key goes nowhere else."""

    def __init__(self, url: str, key: str | None) -> None:
        self.name = name_of(url)
        self.away: str | None = None
        """Why the last call got no answer."""
        self.wasted_seconds = 0.0
        """How long it took to find that out."""
        self._url, self._key = url.rstrip("/").removesuffix("/v1"), key
        self._refusals: dict[str, int] = {}
        address, login = split_login(self._url)
        self._http = httpx.AsyncClient(
            base_url=address,
            auth=login,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=False,
            verify=_trusting_context() if httpx.URL(url).scheme == "https" else _NO_TLS,
            # vLLM closes idle connections after 5 s.
            limits=httpx.Limits(max_connections=100, keepalive_expiry=4),
        )

    @property
    def locked(self) -> str | None:
        """What is wrong with the key, if a route refuses it."""
        if not self._refusals:
            return None
        cause = (
            "it does not take --engine-key" if self._key else "it wants a key, and there is no --engine-key"
        )
        return f"{cause} ({min(self._refusals.values())})"

    async def ask(
        self,
        route: str,
        fields: Mapping[str, Any] | None,
        seconds: float,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> Reply:
        """POST the fields, or GET if there are none. Raises UnavailableError if the engine is away."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                reply = await self._exchange(route, fields, max_bytes)
        except TimeoutError:
            cause = f"nothing came in {seconds:g} s"
        except (httpx.HTTPError, OSError, RuntimeError) as error:  # The last is from a client just closed.
            cause = self.hide_secrets(str(error) or type(error).__name__)
        else:
            if reply.status not in _AWAY:
                self.away = None
                self._note_access(route, reply.status)
                return reply
            cause = f"it gives the status {reply.status}"
        self.away, self.wasted_seconds = cause, time.monotonic() - started
        raise self.absence()

    async def glance(self, route: str, seconds: float, max_bytes: int) -> bytes:
        """GET a route that an engine need not have. A failure gives no bytes, and is not held against it."""
        with suppress(TimeoutError, httpx.HTTPError, OSError, RuntimeError):
            async with asyncio.timeout(seconds):
                status, body = await self._exchange(route, None, max_bytes)
            return body if status == 200 else b""
        return b""

    def absence(self) -> UnavailableError:
        return UnavailableError(f"the engine at {self.name} did not answer: {self.away}")

    def hide_secrets(self, text: str) -> str:
        return mask(text, self._url, self._key)

    async def close(self) -> None:
        await self._http.aclose()

    async def _exchange(self, route: str, fields: Mapping[str, Any] | None, max_bytes: int) -> Reply:
        if fields is None:  # These are rare, and a fleet's idle connections would be many.
            call = self._http.stream("GET", route, headers={"Connection": "close"})
        else:
            content, headers = msgspec.json.encode(fields), {"Content-Type": "application/json"}
            call = self._http.stream("POST", route, content=content, headers=headers)
        body = bytearray()
        async with call as response:
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > max_bytes:
                    return Reply(response.status_code, b"")
        return Reply(response.status_code, bytes(body))

    def _note_access(self, route: str, status: int) -> None:
        guard = "/v1" if route.startswith("/v1/") else route  # vLLM guards these together, and no others.
        if status not in LOCKED:
            self._refusals.pop(guard, None)
        elif status == 401 or not route.endswith("/render"):  # vLLM forbids render routes that are off.
            self._refusals[guard] = status


def _trusting_context() -> ssl.SSLContext:
    """Trust the public authorities, the system's, and those in SSL_CERT_FILE and SSL_CERT_DIR."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return accept_private_authorities(context)
