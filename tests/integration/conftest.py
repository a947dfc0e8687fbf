from contextlib import closing

import pytest

from kvindex.app.tools.publisher import Publisher
from tests.support.service import Child


@pytest.fixture
def record(own):
    def start(path, *flags):
        child = own(Child("record", f"--out={path}", *flags))
        child.wait_for_line("recording to")
        return child

    return start


@pytest.fixture
def publisher(own):
    def connect(recorder, topic="kv@a@m"):
        endpoint = recorder.wait_for_line(r"publish to (\S+)")[1]
        connected = own(closing(Publisher(topic, connect=endpoint)))
        connected.wait_for_subscriber()
        return connected

    return connect
