"""Starts `serve` with flags that it must refuse."""

from tests.support.service import Child

SECRET = "hunter2"


def refusal(*flags):
    """The one line with which `serve` ends. It never holds the secret."""
    with Child("serve", "--port=0", "--zmq-bind=tcp://127.0.0.1:*", *flags) as child:
        assert child.process.wait(30) == 2
        (line,) = child.log.splitlines()
    assert SECRET not in line
    return line
