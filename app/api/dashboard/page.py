"""The dashboard and `/docs`. Each is one document that holds no data, so that it can be a 401's body too."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from kvindex.app.api.access import flags_of, keys_that_open
from kvindex.app.api.replies import Reply

_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16' fill='%232f6fde'%3E"
    "%3Cpath d='M1 2h14v3H1zM1 7h9v3H1zM1 12h5v3H1z'/%3E%3C/svg%3E"
)


class _Source(NamedTuple):
    """The files of one page."""

    html: str
    scripts: tuple[str, ...]
    """They are joined into one module, in this order, after those that both pages have."""
    runs_fetched_files: bool = False


_SHARED_SCRIPTS = ("dom", "api", "login")
_SOURCES = {
    "/": _Source(
        "page.html",
        ("charts", "traffic", "findings", "pods", "replicas", "curl", "forms", "prompt", "main"),
    ),
    "/docs": _Source("docs.html", ("docs",), runs_fetched_files=True),
}


@cache
def page(path: str) -> Reply:
    source = _SOURCES[path]
    style = _read("style.css")
    script = "\n".join(_read(f"{name}.js") for name in (*_SHARED_SCRIPTS, *source.scripts))
    html = _read(source.html)
    for blank, filled in {
        '<link rel="icon">': f'<link rel="icon" href="{_ICON}">',
        '<form id="login"></form>': _read("login.html").format(flags=flags_of(keys_that_open("GET", path))),
        "<style></style>": f"<style>{style}</style>",
        "<script></script>": f'<script type="module">{script}</script>',
    }.items():
        html = html.replace(blank, filled)
    fetched = " blob:" if source.runs_fetched_files else ""
    policy = (
        f"default-src 'none'; script-src {_digest(script)}{fetched}; style-src {_digest(style)}{fetched}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = (
        ("content-security-policy", policy if fetched else f"{policy}; require-trusted-types-for 'script'"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cache-control", "no-store"),
    )
    return Reply(200, html.encode(), "text/html; charset=utf-8", headers)


def _read(name: str) -> str:
    return files("kvindex.app.api.dashboard").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
