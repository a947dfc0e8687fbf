"""`kvindex score`."""

import argparse
import sys

from kvindex.app.cli.client import DEFAULT_URL, given_key, post, print_ranking, read_ranking
from kvindex.errors import KvindexError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help="the prompt; - reads it from standard input")
    parser.add_argument("--url", default=DEFAULT_URL, help="the service (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the service's key (default: KVINDEX_API_KEY)")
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
    api_key = given_key(flags.api_key)
    reply = post(flags.url, "/v1/score", {"model": flags.model, **prompt}, api_key)
    ranking = read_ranking(reply)
    if flags.json:
        print(reply.decode())
    else:
        print_ranking(ranking)
    return 0
