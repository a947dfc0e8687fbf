"""The outside programs that tests and benchmarks run.

`python -m tests.support.programs [NAME...]` gets the missing ones, and prints the paths of those named.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / ".venv" / "programs"
_PACKAGES = {
    "valkey-server": ("valkey-server", "valkey-server"),
    "redis-server": ("redis-server", "redis-server"),
    "promtool": (None, "prometheus"),
    "openssl": ("openssl", "openssl"),
    "docker-compose": ("docker-compose", None),
    "etcd": ("etcd", "etcd-server"),
    "kube-apiserver": ("kubernetes-server", None),
    "helm": ("kubernetes-helm", None),
    "go": ("go", "golang-go"),
    "chromium": (None, "chromium"),
}
"""Program → its package in conda-forge, and in Debian."""
_NEED_SYSTEM_LIBRARIES = {"chromium"}


def program(name: str) -> str:
    """Its path: on PATH, else installed in `.venv`, else by the system."""
    # Each has a folder of its own, since Valkey's package has a `redis-server` too.
    path = os.pathsep.join(
        [os.environ.get("PATH", ""), str(_FOLDER / name / "bin"), str(_FOLDER / name / "usr" / "bin")]
    )
    if not shutil.which(name, path=path):
        _FOLDER.mkdir(parents=True, exist_ok=True)
        with (_FOLDER / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Tests and set-up run side by side, and installers may not.
            if not shutil.which(name, path=path):
                _install(name)
    if found := shutil.which(name, path=path):
        return found
    raise RuntimeError(f"{name} is needed: put it on PATH, or install micromamba so that it can be fetched")


def _install(name: str) -> None:
    conda_package, debian_package = _PACKAGES[name]
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda and conda_package:
        channel = "--override-channels", "--channel", "conda-forge"
        _run(conda, "create", "--quiet", "--yes", "--prefix", str(_FOLDER / name), *channel, conda_package)
    elif debian_package and shutil.which("apt-get"):
        unpacks = conda_package is None and name not in _NEED_SYSTEM_LIBRARIES
        _get_from_debian(debian_package, _FOLDER / name if unpacks else None)


def _get_from_debian(package: str, folder: Path | None) -> None:
    """With a folder, it is only unpacked there, so that the system starts no service for it."""
    apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
    _run(*apt, "update")
    if folder is None:
        _run(*apt, "install", "--yes", package)
        return
    folder.mkdir(parents=True, exist_ok=True)
    _run("apt-get", "download", package, cwd=folder)
    for archive in folder.glob("*.deb"):
        _run("dpkg", "--extract", str(archive), str(folder))
        archive.unlink()


def _run(*command: str, cwd: Path | None = None) -> None:
    subprocess.run(command, cwd=cwd, check=False, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    for needed in sys.argv[1:] or _PACKAGES:
        found_at = program(needed)
        if needed in sys.argv:
            print(found_at)
