"""The command line. Exit status: 0 done, 1 a check failed, 2 bad input or usage."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from kvindex.app.cli.terminal import printable
from kvindex.app.monitoring.logs import mask_log_records
from kvindex.errors import KvindexError
from kvindex.masking import mask

# Each module is imported only when its command runs, so that `score` need not wait for the server's imports.
_COMMANDS = {
    "serve": "run the service",
    "demo": "run the service with a simulated fleet and traffic",
    "score": "ask a running service which pods hold a text",
    "doctor": "say why a running service's scores are zero or wrong, and what to change",
    "tokenizer-server": "run the tokenizer sidecar on a Unix socket",
    "record": "write engines' live events to a capture, or anonymize a capture",
    "replay": "rebuild the index from captures, and check it against the engine's answers",
    "simulate": "compare routing policies on a request trace",
}


class _Parser(argparse.ArgumentParser):
    """A parser whose complaint is one line, with no usage text."""

    def error(self, message: str) -> NoReturn:
        raise KvindexError(f"{message} (see {self.prog} --help)")


def run(arguments: Sequence[str]) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start an idle thread for each core.
    mask_log_records()
    try:
        flags = _parse(arguments)
        status: int = flags.run(flags)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (KvindexError, OSError) as error:
        if isinstance(error, OSError):  # Python flushes again as it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"kvindex: {printable(mask(str(error)))}", file=sys.stderr)
        return 2
    except Exception:
        print(mask(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return status


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    from kvindex.indexer import core  # A bad KVINDEX_CORE is bad input too.

    parser = _Parser(prog="kvindex", description="Ranks LLM servers by cached prefix.", allow_abbrev=False)
    parser.add_argument(
        "--version", action="version", version=f"kvindex {version('kvindex')} ({core.NAME} core)"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, job in _COMMANDS.items():
        command = commands.add_parser(name, help=job, description=job, allow_abbrev=False)
        if name in arguments[:1]:
            module = import_module(f"kvindex.app.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        # What follows a mistyped --api-key is the key.
        parser.error("unrecognized arguments: " + re.sub(r"(--\S*key)[= ]\S+", r"\1 ***", " ".join(unknown)))
    return flags
