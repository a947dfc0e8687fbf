"""Asks a running service, and prints its rankings."""

import argparse
import os
from typing import TypeVar

import httpx
import msgspec

from kvindex.app.cli.config import split_keys
from kvindex.app.cli.terminal import describe_tiers, print_table, printable
from kvindex.app.http_client import client_options
from kvindex.errors import KvindexError
from kvindex.indexer.scoring.types import PodScore, Ranking
from kvindex.masking import mask

DEFAULT_URL = "http://127.0.0.1:8080"
_TIMEOUT = httpx.Timeout(90, connect=5)
_BAR_WIDTH = 12
_T = TypeVar("_T")


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="the service (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the service's key (default: KVINDEX_API_KEY)")


def ask(flags: argparse.Namespace, route: str, kind: type[_T], body: object = None) -> tuple[_T, bytes]:
    """Get a route, or post `body` to it, and return the reply both as a `kind` and as it came.

    If the service refuses, the KvindexError has the service's own message.
    """
    url = flags.url if "://" in flags.url else f"http://{flags.url}"
    method, options = "GET" if body is None else "POST", client_options(_given_key(flags.api_key))
    try:
        response = httpx.request(method, url.rstrip("/") + route, json=body, timeout=_TIMEOUT, **options)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise KvindexError(mask(f"cannot ask {url}: {error}", url)) from None
    try:
        if not response.is_success:
            raise KvindexError(response.json()["error"]["message"])
        return msgspec.json.decode(response.content, type=kind), response.content
    except (ValueError, KeyError, TypeError, RecursionError):
        raise KvindexError(f"{url} answered {response.status_code}, but not as kvindex does") from None


def _given_key(flag: str | None) -> str | None:
    """Return the key to send. If the variable has several, as a service's may, that is the first."""
    text = os.environ.get("KVINDEX_API_KEY") if flag is None else flag
    if text is None:
        return None
    keys = split_keys(text) if flag is None else [text]
    if not (keys and keys[0].strip()):
        raise KvindexError(f"{'KVINDEX_API_KEY' if flag is None else '--api-key'} is empty")
    return keys[0].strip()


def print_ranking(ranking: Ranking) -> None:
    tokens = "not tokenized" if ranking.prompt_tokens is None else f"{ranking.prompt_tokens} prompt tokens"
    print(printable(f"{ranking.model or 'no model'}: {tokens}"))
    if ranking.pods:
        print_table(("pod", "rank", "score", "cached", "tiers", "state"), map(_row, ranking.pods))
    else:
        print("no pod holds the start of this prompt")
    for warning in ranking.warnings:
        print(printable(f"warning: {warning.code}: {warning.message}"))


def _row(row: PodScore) -> tuple[object, ...]:
    score = f"{row.score:.3f} {'#' * round(row.score * _BAR_WIDTH):.<{_BAR_WIDTH}}"
    state = row.state if row.exact else f"{row.state}, inexact"
    return row.pod, row.dp_rank, score, row.cached_tokens, describe_tiers(row.tiers), state
