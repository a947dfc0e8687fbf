"""`kvindex score`: asks a running service which pods hold a text."""

import argparse
import sys

from kvindex.app.cli.client import add_service_flags, ask, print_ranking
from kvindex.errors import KvindexError
from kvindex.indexer.scoring.types import Ranking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help="the prompt; - reads it from standard input")
    add_service_flags(parser)
    parser.add_argument("--model", help="needed if the fleet serves several")
    parser.add_argument("--chat", action="store_true", help="send the text as a user's chat message")
    parser.add_argument("--json", action="store_true", help="print the service's reply, not a table")


def run(flags: argparse.Namespace) -> int:
    try:
        text = (
            sys.stdin.buffer.read().decode("utf-8-sig") if flags.text == "-" else flags.text.encode().decode()
        )
    except UnicodeError:
        raise KvindexError("the text is not UTF-8") from None
    prompt = {"messages": [{"role": "user", "content": text}]} if flags.chat else {"prompt": text}
    ranking, reply = ask(flags, "/v1/score", Ranking, {"model": flags.model, **prompt})
    if flags.json:
        print(reply.decode())
    else:
        print_ranking(ranking)
    return 0
