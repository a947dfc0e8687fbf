"""`kvindex tokenizer-server`: runs the tokenizer sidecar."""

import argparse
import asyncio
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from kvindex.app.bodies import MAX_VALUES, check_json_size
from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.process import on_stop_signals, prepare_process
from kvindex.errors import SettingError
from kvindex.indexer.ingest.sockets import why_not_replaceable
from kvindex.tokenization.sidecar.llmd import Limits
from kvindex.tokenization.sidecar.server import Sidecar

logger = logging.getLogger("kvindex")

_MAX_FIELDS = MAX_VALUES * 3 // 5
"""A message is five values in JSON, and three fields in protobuf."""
_SETTINGS = (
    "tokenizer",
    "alias",
    "model_setting",
    "tokenizer_cache_bytes",
    "max_tokenizers",
    "max_tokenizer_queue",
    "max_body_bytes",
    "max_buffered_bytes",
    "max_prompt_tokens",
    "max_nesting",
    "log_level",
    "log_format",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--socket", metavar="PATH", required=True, help="the Unix socket to listen on")
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    settings = gather_settings(flags, os.environ, _SETTINGS)
    for_tokenizers, budget = settings.for_tokenizers(), settings.body_budget()
    check_json = partial(check_json_size, max_nesting=settings.max_nesting)
    limits = Limits(settings.max_prompt_tokens, _MAX_FIELDS, check_json)
    _check_socket(Path(flags.socket).absolute())
    prepare_process(settings)
    uvloop.run(_serve(partial(Sidecar, for_tokenizers, budget, limits), flags.socket))
    return 0


def _check_socket(path: Path) -> None:
    """Refuse a path that is in use or cannot be bound.

    gRPC would take over a live socket, and reports a path that it cannot bind in many lines.
    """
    try:
        if cause := why_not_replaceable(path):
            raise SettingError(f"cannot listen on {path}: {cause}")
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(str(path))
        path.unlink()
    except OSError as error:
        raise SettingError(f"cannot listen on {path}: {error.strerror or error}") from None


async def _serve(make_sidecar: Callable[[], Sidecar], path: str) -> None:
    stopping = asyncio.Event()
    on_stop_signals(stopping.set)
    sidecar = make_sidecar()
    await sidecar.start(path)
    logger.info("tokenizing on %s", path)
    await stopping.wait()
    await sidecar.stop()
