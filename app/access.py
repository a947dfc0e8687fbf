"""Who may ask what: the API key, and what is refused without one."""

import ipaddress
import secrets
from collections.abc import Iterable

OPEN_PATHS = ("/healthz", "/readyz")


class UnauthorizedError(Exception):
    """A request without the right key."""


class Access:
    def __init__(self, api_key: str | None, listener_host: str) -> None:
        self.has_key = api_key is not None
        self._key = (api_key or "").encode()
        self._is_loopback = ipaddress.ip_address(listener_host.partition("%")[0]).is_loopback

    def check_key(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        for name, value in headers:
            if name == b"authorization":
                scheme, _, token = value.partition(b" ")
                if scheme.lower() == b"bearer" and secrets.compare_digest(token.strip(), self._key):
                    return
        raise UnauthorizedError("this service needs the header Authorization: Bearer KEY, with its --api-key")

    def check_privilege(self, origin: str | None) -> None:
        """For the routes that change or export state. `origin` is the header that browsers add."""
        if self.has_key:
            return
        if not self._is_loopback:
            raise UnauthorizedError("this route needs --api-key, since the service listens beyond loopback")
        if origin:
            raise UnauthorizedError("this route needs --api-key to be used from a web page")
