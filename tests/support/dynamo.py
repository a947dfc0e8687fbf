"""NVIDIA Dynamo's indexer or selection service as a child process. Running this module installs them."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

import httpx

from tests.support.closing import Closing
from tests.support.ports import free_port
from tests.support.private_network import is_private
from tests.support.service import wait_for

VERSION = "1.6.1"

_ENVIRONMENT = Path(__file__).parents[2] / ".venv" / f"dynamo-{VERSION}"


def install_dynamo() -> Path:
    """The Python of its own environment. Call it first outside the private network, which has no way out."""
    python, installed = _ENVIRONMENT / "bin" / "python", _ENVIRONMENT / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        pip = str(python), "-m", "pip", "install", "--quiet"
        subprocess.run([*pip, f"ai-dynamo-runtime=={VERSION}"], check=True)
        subprocess.run([*pip, "--no-deps", f"ai-dynamo=={VERSION}"], check=True)
        installed.touch()
    return python


class RunningDynamo(Closing):
    """`flags` are those of `python -m dynamo.MODULE`. It has `process`, `url` and `http`."""

    def __init__(self, *flags: str, module: str = "indexer") -> None:
        if not is_private():
            raise RuntimeError("Dynamo listens on every address, with no key: use run_in_private_network")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self._log = TemporaryFile("a+")  # noqa: SIM115 - it lasts as long as the process
        self.process = subprocess.Popen(
            [install_dynamo(), "-I", "-m", f"dynamo.{module}", "--port", str(port), *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_for(self._answers, "Dynamo to answer", pause=0.05)
        except BaseException:
            self.close()
            raise

    @property
    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.http.close()
        self._log.close()

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"Dynamo ended with status {self.process.returncode}:\n{self.log}")
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


if __name__ == "__main__":
    install_dynamo()
