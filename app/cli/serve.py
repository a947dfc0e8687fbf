"""`kvindex serve`."""

import argparse
import os

from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.server import run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser)
    parser.epilog = "Each flag is also a variable: --zmq-bind is KVINDEX_ZMQ_BIND."


def run(flags: argparse.Namespace) -> int:
    run_server(gather_settings(flags, os.environ))
    return 0
