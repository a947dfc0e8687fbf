"""`kvindex score`: asks a running service which pods hold a text."""

import argparse
import sys

import msgspec

from kvindex.app.cli.client import add_service_flags, open_client, print_ranking
from kvindex.errors import KvindexError
from kvindex.tokenization.backend import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help="the prompt; - reads it from standard input")
    add_service_flags(parser, "score")
    parser.add_argument("--model", help="needed if the fleet serves several")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--api",
        choices=list(map(str, Api)),
        default="completions",
        help="the kind of request (default: %(default)s)",
    )
    kind.add_argument("--chat", action="store_const", dest="api", const="chat", help="short for --api chat")
    parser.add_argument("--json", action="store_true", help="print the service's reply, not a table")


def run(flags: argparse.Namespace) -> int:
    try:
        text = (
            sys.stdin.buffer.read().decode("utf-8-sig") if flags.text == "-" else flags.text.encode().decode()
        )
    except UnicodeError:
        raise KvindexError("the text is not UTF-8") from None
    body = {"model": flags.model, **_as_request(text, Api(flags.api))}
    with open_client(flags) as client:
        ranking = client.score(body, api=flags.api)
    if flags.json:
        print(msgspec.json.encode(ranking).decode())
    else:
        print_ranking(ranking)
    return 0


def _as_request(text: str, api: Api) -> dict[str, object]:
    if api in (Api.CHAT, Api.MESSAGES):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return {"prompt" if api is Api.COMPLETIONS else "input": text}
