"""Watching and stopping `kvindex record`."""

import json
import signal
import zlib

from tests.support.commands import kvindex
from tests.support.service import wait_for

ANYWHERE = "--zmq-bind=tcp://127.0.0.1:*"


def lines_in(path):
    """As far as they are written."""
    data = path.read_bytes()
    data = zlib.decompressobj(31).decompress(data) if path.suffix == ".gz" else data
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def wait_for_record(path, **fields):
    wait_for(lambda: any(fields.items() <= line.items() for line in lines_in(path)), str(fields), pause=0.05)


def stop(child, number=signal.SIGINT):
    child.process.send_signal(number)
    return child.process.wait(60)


def report_of(*arguments):
    return json.loads(kvindex("replay", "--json", *arguments).stdout)
