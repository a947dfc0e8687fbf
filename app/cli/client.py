"""What the commands that ask a running service share: their flags, their client and their table."""

import argparse
import os

from kvindex._client import Client
from kvindex.app.cli.config import split_keys
from kvindex.app.cli.terminal import describe_tiers, print_table, printable
from kvindex.errors import KvindexError
from kvindex.indexer.scoring.types import PodScore, Ranking

DEFAULT_URL = "http://127.0.0.1:8080"
TIMEOUT_SECONDS = 90
"""Long enough for the service to fetch a tokenizer."""
_BAR_WIDTH = 12


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="the service (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the service's key (default: KVINDEX_API_KEY)")


def open_client(flags: argparse.Namespace) -> Client:
    return Client(flags.url, _given_key(flags.api_key), timeout=TIMEOUT_SECONDS)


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
