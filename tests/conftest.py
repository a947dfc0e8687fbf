import importlib
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from harness.service import RunningService
from indexer import core as active_core
from indexer.core import plain
from tests.local_fleet import LocalFleet
from tests.recorded import SMOL
from tokenization.hub import find_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a test may not be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def use_core(monkeypatch):
    """Switches the core under the code in this process. A missing compiled core is a failure."""

    def use(name):
        module = plain if name == "python" else importlib.import_module("indexer.core.compiled")
        for primitive in vars(module).keys() & vars(active_core).keys():
            if not primitive.startswith("_") and primitive != "os":
                monkeypatch.setattr(active_core, primitive, getattr(module, primitive))

    return use


@pytest.fixture(params=["compiled", "python"])
def core(request, use_core):
    use_core(request.param)
    return request.param


@pytest.fixture
def fleet(core):
    return LocalFleet()


@pytest.fixture(scope="session")
def smol_folder():
    return find_folder(SMOL)


@pytest.fixture
def service():
    with RunningService() as running:
        yield running


@pytest.fixture
def socket_path():
    """A socket's path may have about 100 characters, which `tmp_path` can exceed."""
    with TemporaryDirectory() as folder:
        yield Path(folder, "socket")
