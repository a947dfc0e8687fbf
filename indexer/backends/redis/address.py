"""The parser of `--store` URLs. No message made here quotes one, since it may hold a password."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from kvindex.errors import SettingError
from kvindex.indexer.hosts import with_port

_SCHEMES = [f"{name}{end}" for end in ("", "+sentinel") for name in ("redis", "rediss", "valkey", "valkeys")]
_URL = re.compile(
    r"(?P<scheme>[a-z+]+)://(?:(?P<user>.*)@)?(?P<hosts>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?"
)
_HOST = re.compile(
    r"(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("db", "username", "password", "sentinel_username", "sentinel_password", "ssl_check_hostname")


class Node(NamedTuple):
    """A server. A port of 0 makes `host` the path of a Unix socket."""

    host: str
    port: int

    def __str__(self) -> str:
        return with_port(self.host, self.port) if self.port else self.host


class Login(NamedTuple):
    """A user's name and password, either of which may be missing."""

    username: str | None
    password: str | None


class Tls(NamedTuple):
    """The files and the setting for a TLS connection."""

    ca_certs: str | None
    certfile: str | None
    keyfile: str | None
    check_hostname: bool


@dataclass(frozen=True)
class Address:
    """Where a store is and how to log in to it, as its URL says."""

    nodes: tuple[Node, ...]
    """The server, some of a Cluster's nodes, or the Sentinels."""
    master: str | None
    """The name by which the Sentinels know the server."""
    db: int
    tls: Tls | None
    login: Login = field(repr=False)
    sentinel_login: Login = field(repr=False)

    def __str__(self) -> str:
        nodes = ",".join(map(str, self.nodes))
        return f"{self.master} (by the Sentinels at {nodes})" if self.master else nodes


def parse_address(url: str) -> Address:
    """Read a URL, or raise SettingError. Libraries refuse its list of hosts, or a `[` in its password.

    >>> address = parse_address("redis+sentinel://app:p%40ss@a,b:26380/kv/2")
    >>> str(address), address.db, address.login.password
    ('kv (by the Sentinels at a:26379,b:26380)', 2, 'p@ss')
    """
    parts = _URL.fullmatch(url)
    if not parts or parts["scheme"] not in (*_SCHEMES, "unix"):
        schemes = ", ".join(f"{scheme}://" for scheme in _SCHEMES[:5])
        raise SettingError(f"--store must be memory, or a URL that starts with {schemes} or unix://")
    if re.search("[/?]", parts["user"] or ""):
        raise _wrong("has a / or ? before its last @; percent-encode those in a password, and @ in an option")
    scheme, _, by_sentinel = parts["scheme"].partition("+")
    options = dict(parse_qsl((parts["query"] or "").replace("+", "%2B"), keep_blank_values=True))
    if not options.keys() <= {*_OPTIONS, *_TLS_FILES}:
        raise _wrong(f"has an unknown option; there are {', '.join((*_OPTIONS, *_TLS_FILES))}")
    path, master = unquote(parts["path"]), None
    if scheme == "unix":
        if parts["hosts"] or len(path) < 2 or not path.isprintable():
            raise _wrong("must be of the form unix:///PATH")
        nodes, path = [Node(path, 0)], ""
    else:
        nodes = [_node(host, 26379 if by_sentinel else 6379) for host in parts["hosts"].split(",")]
    if by_sentinel:
        master, _, path = path.lstrip("/").partition("/")
        if not master:
            raise _wrong("must name the master, as in redis+sentinel://HOST:26379/NAME")
    db = path.strip("/") or options.get("db", "0")
    if not re.fullmatch("[0-9]{1,9}", db):
        raise _wrong("has a database that is not a number")
    username, _, password = map(unquote, (parts["user"] or "").partition(":"))
    return Address(
        tuple(nodes),
        master,
        int(db),
        _tls(scheme in ("rediss", "valkeys"), options),
        Login(username or options.get("username"), password or options.get("password")),
        Login(options.get("sentinel_username"), options.get("sentinel_password")),
    )


def _node(text: str, default_port: int) -> Node:
    match = _HOST.fullmatch(text)
    if not match or not 0 < (port := int(match["port"] or default_port)) < 2**16:
        raise _wrong("needs a HOST or HOST:PORT, with a port from 1 to 65535")
    return Node(match["six"] or match["name"], port)


def _tls(is_wanted: bool, options: dict[str, str]) -> Tls | None:
    if not is_wanted:
        if any(name.startswith("ssl_") for name in options):
            raise _wrong("has TLS options, so it must start with rediss:// or valkeys://")
        return None
    for name in _TLS_FILES:
        if name in options and not os.path.isfile(options[name]):  # noqa: PTH113 - false for any bad path
            raise _wrong(f"has an {name} that is not a file")
    check = options.get("ssl_check_hostname", "true").lower()
    if check not in ("true", "false"):
        raise _wrong("has an ssl_check_hostname that is neither true nor false")
    ca_certs, certfile, keyfile = map(options.get, _TLS_FILES)
    return Tls(ca_certs, certfile, keyfile, check == "true")


def _wrong(fault: str) -> SettingError:
    return SettingError(f"the --store URL {fault}")
