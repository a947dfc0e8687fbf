"""The dashboard as one document that holds no data and loads nothing, so that it can be a 401's body too."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from kvindex.app.api.replies import Reply

PAGE_PATH = "/"
_SCRIPTS = (
    "dom.js",
    "api.js",
    "charts.js",
    "traffic.js",
    "findings.js",
    "pods.js",
    "replicas.js",
    "prompt.js",
    "main.js",
)
"""They are joined into one module, in this order."""


@cache
def page() -> Reply:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    headers = (
        ("content-security-policy", policy),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cache-control", "no-store"),
    )
    return Reply(200, html.encode(), "text/html; charset=utf-8", headers)


def _read(name: str) -> str:
    return files("kvindex.app.api.dashboard").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
