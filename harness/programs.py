"""The outside programs that tests and benchmarks run. `python -m harness.programs` gets the missing ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_FOLDER = Path(sys.prefix, "programs")
_PACKAGES = {
    "valkey-server": ("valkey-server", "valkey-server"),
    "redis-server": ("redis-server", "redis-server"),
    "openssl": ("openssl", "openssl"),
    "docker-compose": ("docker-compose", None),
    "etcd": ("etcd", "etcd-server"),
    "kube-apiserver": ("kubernetes-server", None),
}
"""Program → its package in conda-forge, and in Debian."""


def program(name: str) -> str:
    """Its path: on PATH, else installed beside this Python environment, else by the system."""
    conda_package, debian_package = _PACKAGES[name]
    # Each has a folder of its own, since Valkey's package has a `redis-server` too.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(_FOLDER / name / "bin")])
    if not shutil.which(name, path=path):
        if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
            channel = "--override-channels", "--channel", "conda-forge"
            _run(
                conda, "create", "--quiet", "--yes", "--prefix", str(_FOLDER / name), *channel, conda_package
            )
        elif debian_package and shutil.which("apt-get"):
            apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
            _run(*apt, "update")
            _run(*apt, "install", "--yes", debian_package)
    if found := shutil.which(name, path=path):
        return found
    raise RuntimeError(f"{name} is needed: put it on PATH, or install micromamba so that it can be fetched")


def _run(*command: str) -> None:
    subprocess.run(command, check=False, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    for needed in _PACKAGES:
        program(needed)
