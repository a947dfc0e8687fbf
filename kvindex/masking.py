"""The one place where credentials are taken out of text: messages, replies, findings and log lines."""

import re
from urllib.parse import unquote

_MASK = "***"
_LOGIN = re.compile(r"(?<=://)(?!\*\*\*@)\S{0,4096}@")
_NAMED_VALUE = re.compile(
    r"(password=|api.?key=|[?&][\w.-]{0,32}(?:key|token|secret|sig|signature|credential)=)[^\s&'\"]+",
    re.IGNORECASE,
)
_BEARER = re.compile(r"(Bearer )(?!KEY\b)[^\s'\"]+")
_LEAST_PIECE = 3


def mask(text: str, *secrets: str | None) -> str:
    """Hide the logins of URLs, bearer tokens, and options that are named like credentials.

    A library may quote a credential with nothing round it. So where its error is translated, pass
    the `secrets` that it was given: passwords, or URLs that hold one.

    >>> mask("cannot be 'redis://me:a/b@host:6379?password=c'")
    "cannot be 'redis://***@host:6379?password=***'"
    >>> mask("Invalid port: 'open'", "http://me:open/sesame@host")
    "Invalid port: '***'"
    """
    for secret in filter(None, secrets):
        for piece in _pieces_of(secret):
            text = text.replace(piece, _MASK)
    text = _LOGIN.sub(f"{_MASK}@", text)
    return _BEARER.sub(rf"\1{_MASK}", _NAMED_VALUE.sub(rf"\1{_MASK}", text))


def _pieces_of(secret: str) -> list[str]:
    """The spellings of a secret. A URL parser cuts a password at any character that should be encoded."""
    if "://" not in secret:
        return [secret.strip() or secret]
    login = secret.partition("://")[2].rpartition("@")[0]
    password = login.partition(":")[2] or login
    cuts = [piece for piece in re.split(r"[/?#@:\s]", password) if len(piece) >= _LEAST_PIECE]
    return [password, unquote(password), *cuts] if password else []
