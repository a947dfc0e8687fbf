"""Asking a running service, and printing what it says."""

import os
import re
import ssl
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec

from kvindex.app.cli.terminal import describe_tiers, print_table, printable, score_bar
from kvindex.errors import KvindexError
from kvindex.indexer.scoring.types import Ranking
from kvindex.masking import mask

DEFAULT_URL = "http://127.0.0.1:8080"
_TIMEOUT = httpx.Timeout(90, connect=5)


def given_key(flag: str | None) -> str | None:
    """The key for a command that asks a service: the flag's, or else the variable's."""
    key = os.environ.get("KVINDEX_API_KEY") if flag is None else flag
    if key is not None and not key.strip():
        raise KvindexError(f"{'KVINDEX_API_KEY' if flag is None else '--api-key'} is empty")
    return key and key.strip()


def client_options(api_key: str | None) -> dict[str, Any]:
    """For an httpx client. Proxy variables are for the internet, and would send prompts there."""
    if api_key and not re.fullmatch("[!-~]+", api_key):
        raise KvindexError("an API key holds only printable ASCII characters, and no spaces")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {"headers": headers, "trust_env": False, "verify": ssl.create_default_context()}


def post(url: str, route: str, body: Mapping[str, object], api_key: str | None) -> bytes:
    return _ask("POST", url, route, body, api_key)


def get(url: str, route: str, api_key: str | None) -> bytes:
    return _ask("GET", url, route, None, api_key)


def _ask(method: str, url: str, route: str, body: Mapping[str, object] | None, api_key: str | None) -> bytes:
    """The reply's body. Raises KvindexError with the service's own message if it refuses."""
    url = url if "://" in url else f"http://{url}"
    try:
        response = httpx.request(
            method, url.rstrip("/") + route, json=body, timeout=_TIMEOUT, **client_options(api_key)
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise KvindexError(mask(f"cannot ask {url}: {error}", url)) from None
    if response.is_success:
        return response.content
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{url} answered {response.status_code}; is it kvindex?"
    raise KvindexError(message)


def read_ranking(reply: bytes) -> Ranking:
    try:
        return msgspec.json.decode(reply, type=Ranking)
    except msgspec.DecodeError as error:
        raise KvindexError(f"the reply is not a ranking: {error}") from None


def print_ranking(ranking: Ranking) -> None:
    tokens = "not tokenized" if ranking.prompt_tokens is None else f"{ranking.prompt_tokens} prompt tokens"
    print(printable(f"{ranking.model or 'no model'}: {tokens}"))
    if ranking.pods:
        rows = [
            (
                row.pod,
                row.dp_rank,
                score_bar(row.score),
                row.cached_tokens,
                describe_tiers(row.tiers),
                row.state if row.exact else f"{row.state}, inexact",
            )
            for row in ranking.pods
        ]
        print_table(("pod", "rank", "score", "cached", "tiers", "state"), rows)
    else:
        print("no pod holds the start of this prompt")
    for warning in ranking.warnings:
        print(printable(f"warning: {warning.code}: {warning.message}"))
