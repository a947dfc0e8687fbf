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


def add_service_flags(parser: argparse.ArgumentParser, lesser_kind: str) -> None:
    """`lesser_kind` is the kind of key that will do in place of an API key: read or score."""
    variables = "KVINDEX_API_KEY", f"KVINDEX_{lesser_kind.upper()}_KEY"
    parser.add_argument("--url", default=DEFAULT_URL, help="the service (default: %(default)s)")
    parser.add_argument(
        "--api-key",
        f"--{lesser_kind}-key",
        metavar="KEY",
        help=f"the service's key (default: {', or else '.join(variables)})",
    )
    parser.set_defaults(key_variables=variables)


def open_client(flags: argparse.Namespace) -> Client:
    return Client(flags.url, _given_key(flags), timeout=TIMEOUT_SECONDS)


def _given_key(flags: argparse.Namespace) -> str | None:
    """Return the key to send. If a variable has several, as a service's may, that is the first."""
    given: list[tuple[str, list[str]]] = [] if flags.api_key is None else [("--api-key", [flags.api_key])]
    given += [(name, split_keys(os.environ[name])) for name in flags.key_variables if name in os.environ]
    if not given:
        return None
    origin, keys = given[0]
    if not (keys and keys[0].strip()):
        raise KvindexError(f"{origin} is empty")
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
