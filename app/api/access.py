"""Access control: the API key, and what is refused without one."""

import secrets
from collections.abc import Collection, Mapping
from ipaddress import ip_address

from kvindex.errors import UnauthorizedError

OPEN_PATHS = ("/healthz", "/readyz")
PAGE_PATHS = ("/", "/docs")
"""Another site may link to these. They hold no data, and cannot be framed or read by it."""

_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")


class Access:
    """Decides whether a request may be answered. Headers are by lower-case name."""

    def __init__(self, api_key: str | None, listener_host: str, allowed_hosts: Collection[str] = ()) -> None:
        self.has_key = api_key is not None
        self._key = (api_key or "").encode()
        self._is_loopback = ip_address(listener_host.partition("%")[0]).is_loopback
        self._allowed_origins = {host.lower().encode() for host in allowed_hosts}
        self._allowed_hosts = set(map(_host_of, self._allowed_origins))

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Refuse an HTTP request that lacks the key or, if there is none, comes from a foreign page."""
        if path in OPEN_PATHS:
            return
        if self.has_key:
            self.check_key(headers)
        # A browser names the page's origin in every POST and DELETE, so one without it is a program's.
        elif b"origin" in headers or method in ("GET", "HEAD"):
            self._check_not_a_foreign_page(path, headers)

    def check_key(self, headers: Mapping[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secrets.compare_digest(token.strip(), self._key):
            raise UnauthorizedError(
                "this service needs the header Authorization: Bearer KEY, with its --api-key"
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


def _host_of(address: bytes) -> str:
    """Return the host of a Host header or an origin, in lower case.

    >>> _host_of(b"Page.Example.:80"), _host_of(b"[::1]:80")
    ('page.example.', '::1')
    """
    text = address.decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
