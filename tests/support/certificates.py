"""A private certificate authority of the old kind, which Python refuses by default since 3.13."""

import secrets
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import program

_REQUEST = (
    "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
    "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
)


class Authority:
    """Neither its own certificate nor those that it signs have key identifiers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.certificate, self._key = self._make("-addext", "basicConstraints=critical,CA:TRUE")

    def sign(self, names: str = "IP:127.0.0.1") -> tuple[Path, Path]:
        """Return the files of a server's certificate and key."""
        return self._make("-CA", self.certificate, "-CAkey", self._key, "-addext", f"subjectAltName={names}")

    def _make(self, *options: str | Path) -> tuple[Path, Path]:
        name = secrets.token_hex(4)
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        command = [program("openssl"), *_REQUEST.split(), "-subj", f"/CN={name}", *options]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return cert, key


def be_strict_by_default(monkeypatch: pytest.MonkeyPatch) -> None:
    """Give this process the default of Python 3.13, whichever it runs on."""
    create = ssl.create_default_context

    def create_strict(*arguments, **options):  # type: ignore[no-untyped-def]
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
