"""Running a module in a network namespace of its own, where there is loopback and nothing else."""

import fcntl
import runpy
import socket
import struct
import subprocess
import sys
from pathlib import Path

_SIOCGIFFLAGS, _SIOCSIFFLAGS = 0x8913, 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")


def run_in_private_network(module: str, *arguments: str, etc: Path | None = None) -> str:
    """As `python -m module`, with all that it starts. Returns its output. Raises CalledProcessError.

    They alone see the files of the folder `etc` in place of those in /etc.
    """
    confined = ["unshare", "--map-root-user", "--net"]
    if etc:
        script = 'for file in "$0"/*; do mount --bind "$file" "/etc/${file##*/}" || exit; done; exec "$@"'
        confined += ["--mount", "sh", "-c", script, str(etc)]
    command = [*confined, sys.executable, "-m", "tests.support.private_network", module, *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def is_private() -> bool:
    """Whether loopback is the only interface that is up."""
    with socket.socket() as probe:
        return not any(_is_up(probe, name) for _, name in socket.if_nameindex() if name != "lo")


def _is_up(probe: socket.socket, interface: str) -> bool:
    _, flags = _IFREQ.unpack(fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0)))
    return bool(flags & _IFF_UP)


def _bring_up_loopback() -> None:
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))


if __name__ == "__main__":
    _bring_up_loopback()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
