"""Access control: the keys and what each opens, and what is refused without one."""

import secrets
from collections.abc import Collection, Mapping
from enum import Flag, auto
from ipaddress import ip_address

from kvindex.app.settings import Settings
from kvindex.errors import UnauthorizedError

OPEN_PATHS = ("/healthz", "/readyz")
PAGE_PATHS = ("/", "/docs")
"""Another site may link to these. They hold no data, and cannot be framed or read by it."""
DOCS_FILES = "/docs/files"
"""The folder of Swagger UI's script and style."""

_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")


class Key(Flag):
    """The kinds of key, as in `--api-key`, `--read-key` and `--score-key`."""

    API = auto()
    READ = auto()
    SCORE = auto()


READERS = Key.API | Key.READ
SCHEDULERS = Key.API | Key.SCORE

_SCORING = (
    *("/v1/score", "/v1/explain", "/v1/route", "/v1/claims", "/v1/feedback"),
    *("/v1/tokenize", "/v1/detokenize"),
    *("/score_completions", "/score_chat_completions", "/query"),
)
_OPENED_BY = {
    **{("GET", path): READERS for path in ("/", "/metrics", "/v1/pods", "/v1/overview", "/workers")},
    **{("GET", path): READERS | SCHEDULERS for path in ("/docs", "/openapi.json", "/health")},
    **{("POST", path): SCHEDULERS for path in _SCORING},
}
_FOLDERS_OPENED_BY = {
    ("DELETE", "/v1/claims/"): SCHEDULERS,
    ("GET", "/v1/models/"): SCHEDULERS,
    ("GET", f"{DOCS_FILES}/"): READERS | SCHEDULERS,
}


def keys_that_open(method: str, path: str) -> Key:
    """Return the kinds of key that open a route. One that is not listed takes only an `--api-key`."""
    if kinds := _OPENED_BY.get((method, path)):
        return kinds
    for (its_method, folder), kinds in _FOLDERS_OPENED_BY.items():
        if method == its_method and path.startswith(folder):
            return kinds
    return Key.API


class Access:
    """Decides whether a request may be answered. Headers are by lower-case name."""

    def __init__(self, settings: Settings, listener_host: str, allowed_hosts: Collection[str] = ()) -> None:
        by_kind = {Key.API: settings.api_key, Key.READ: settings.read_key, Key.SCORE: settings.score_key}
        self._keys = [(key.encode(), kind) for kind, keys in by_kind.items() for key in keys]
        self.has_key = bool(self._keys)
        self._is_loopback = ip_address(listener_host.partition("%")[0]).is_loopback
        self._allowed_origins = {host.lower().encode() for host in allowed_hosts}
        self._allowed_hosts = set(map(_host_of, self._allowed_origins))

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Refuse an HTTP request that lacks the key or, if there is none, comes from a foreign page."""
        if path in OPEN_PATHS:
            return
        if self.has_key:
            self.check_key(headers, keys_that_open(method, path))
        # A browser names the page's origin in every POST and DELETE, so one without it is a program's.
        elif b"origin" in headers or method in ("GET", "HEAD"):
            self._check_not_a_foreign_page(path, headers)

    def check_key(self, headers: Mapping[bytes, bytes], wanted: Key) -> None:
        """Refuse a request unless it carries a key of one of these kinds."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token = token.strip() if scheme.lower() == b"bearer" else b""
        given = [kind for key, kind in self._keys if secrets.compare_digest(token, key)]
        if any(kind in wanted for kind in given):
            return
        if given:
            raise UnauthorizedError(f"{flags_of(given[0])} does not open this route; {flags_of(wanted)} does")
        if token:
            raise UnauthorizedError(f"the service has no such key; this route needs its {flags_of(wanted)}")
        raise UnauthorizedError(
            f"this route needs the header Authorization: Bearer KEY, with the service's {flags_of(wanted)}"
        )

    def _check_not_a_foreign_page(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Refuse what a browser asks for another site's page, as it would for any page that it shows.

        A page can also point its own host name at us, and its GETs then show only in that name.
        """
        origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
        # Beyond loopback, programs too ask by name. A page can change a browser's headers, but not drop them.
        is_browser = b"accept-language" in headers or b"Mozilla" in headers.get(b"user-agent", b"")
        if origin is not None or self._is_loopback or is_browser:
            self._check_host(headers)
        if origin is not None:
            address = origin.partition(b"://")[2]
            # A proxy in front of the dashboard may have rewritten `Host`.
            is_own = address == headers.get(b"host") or address in self._allowed_origins
            is_own |= site == b"same-origin" and self._is_own_name(_host_of(address))
        else:
            is_link = headers.get(b"sec-fetch-dest") == b"document" and path in PAGE_PATHS
            is_own = site in (None, b"none", b"same-origin") or is_link
        if not is_own:
            raise UnauthorizedError("without --api-key, this service answers no web page but its own")

    def check_privilege(self, headers: Mapping[bytes, bytes]) -> None:
        """Refuse a request to change or export state, unless it has the key or is a local program's."""
        if self.has_key:
            return
        if not self._is_loopback:
            raise UnauthorizedError("this route needs --api-key, since the service listens beyond loopback")
        if b"origin" in headers:
            raise UnauthorizedError("this route needs --api-key to be used from a web page")
        self._check_host(headers)

    def _check_host(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._is_own_name(host := _host_of(headers.get(b"host", b""))):
            raise UnauthorizedError(
                f"the host name {host!r:.300} could be a web page's; give --allowed-host or --api-key"
            )

    def _is_own_name(self, host: str) -> bool:
        """Whether no stranger can have registered the name: an address, a single word or a private name."""
        is_address = ":" in host or host.replace(".", "").isdecimal()
        return (
            is_address or "." not in host or host.endswith(_PRIVATE_SUFFIXES) or host in self._allowed_hosts
        )


def flags_of(kinds: Key) -> str:
    return " or ".join(f"--{kind.name}-key".lower() for kind in kinds)


def _host_of(address: bytes) -> str:
    """Return the host of a Host header or an origin, in lower case.

    >>> _host_of(b"Page.Example.:80"), _host_of(b"[::1]:80")
    ('page.example.', '::1')
    """
    text = address.decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
