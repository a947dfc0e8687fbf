import gc
import importlib
import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from hypothesis import settings

from kvindex.indexer import core as active_core
from kvindex.indexer.core import plain
from kvindex.tokenization.hub import find_folder
from tests.support.launcher import forking
from tests.support.local_fleet import LocalFleet
from tests.support.programs import program
from tests.support.recorded import ROOT, SMOL
from tests.support.redis_fleet import RedisFleet
from tests.support.redis_servers import Server
from tests.support.reference import TEMPLATE_TIME
from tests.support.service import ThreadService

pytest.register_assert_rewrite("tests.support.traffic", "tests.support.commands")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TIMINGS = {
    "grace": "indexer.ingest.liveness.GRACE_SECONDS",
    "flush_pause": "indexer.backends.redis.beats.BEAT_SECONDS",
    "slow_beat": "indexer.backends.redis.beats.SLOW_BEAT_SECONDS",
    "store_tick": "indexer.backends.redis.replicator.TICK_SECONDS",
    "audit": "indexer.backends.redis.audit.AUDIT_SECONDS",
    "quiet_channel": "indexer.backends.redis.client._QUIET_SECONDS",
    "sentinel": "indexer.backends.redis.client._SENTINEL_SECONDS",
    "store_reply": "indexer.backends.redis.client.TIMEOUT_SECONDS",
    "tombstone": "indexer.backends.redis.replicator.TOMBSTONE_SECONDS",
    "inquiry": "app.discovery.inquiry.TIMEOUT_SECONDS",
    "relist": "app.discovery.watch.RELIST_SECONDS",
    "watch_pause": "app.discovery.watch.MAX_PAUSE_SECONDS",
    "keep_alive": "app.api.protocol.KEEP_ALIVE_SECONDS",
    "lag": "app.api.protocol.MAX_LAG_SECONDS",
    "late": "indexer.ingest.ingestor._LATE_SECONDS",
    "late_in_store": "indexer.backends.redis.freshness._LATE_SECONDS",
    "shutdown": "app.api.server.SHUTDOWN_SECONDS",
    "last_export": "app.monitoring.tracing._LAST_EXPORT_SECONDS",
    "tokenizers_end": "tokenization.pool._CLOSE_SECONDS",
}
"""The timing constants that tests change. Only this table knows where they are."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a test may not be skipped in CI: {report.longrepr}"
    return report


def pytest_collection_finish():
    """A full collection of all the tests' objects would pause a service in this process until it is late."""
    gc.freeze()


def pytest_itemcollected(item):
    """Leaves out of the fast tier all of tests/e2e, and four in five cases of a test that takes a `seed`."""
    seed = item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
    if item.path.is_relative_to(ROOT / "tests" / "e2e") or seed % 5:
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def fork_commands():
    with forking():
        yield


@pytest.fixture
def set_timing(monkeypatch):
    """Changes timing constants, by their names in TIMINGS, for the code that runs in this process."""

    def change(**seconds):
        for name, value in seconds.items():
            monkeypatch.setattr(f"kvindex.{TIMINGS[name]}", value)

    return change


@pytest.fixture(autouse=True)
def allow_for_pauses(request, set_timing):
    """A busy machine can hold up this process for a second, which would rightly cost its answers `exact`."""
    if not request.node.get_closest_marker("freshness"):
        set_timing(late=60, late_in_store=60)


@pytest.fixture(autouse=True)
def stop_template_clock(monkeypatch):
    """Two renderings of a chat would otherwise differ if midnight fell between them."""
    monkeypatch.setattr(
        "kvindex.tokenization.chat.sandbox.datetime", SimpleNamespace(now=lambda: TEMPLATE_TIME)
    )


@pytest.fixture
def use_core(monkeypatch):
    """Switches the core under the code in this process. A missing compiled core is a failure."""

    def use(name):
        module = plain if name == "python" else importlib.import_module("kvindex.indexer.core.compiled")
        for primitive in vars(module).keys() & vars(active_core).keys():
            if not primitive.startswith("_") and primitive not in ("os", "plain"):
                monkeypatch.setattr(active_core, primitive, getattr(module, primitive))

    return use


@pytest.fixture(params=["compiled", "python"])
def core(request, use_core):
    use_core(request.param)
    return request.param


@pytest.fixture(scope="session")
def valkey():
    with Server() as server:
        yield server


@pytest.fixture
def redis_fleet(valkey, set_timing):
    """Makes fleets on Valkey."""
    set_timing(flush_pause=0)
    with ExitStack() as exits:
        yield lambda *models, url=valkey.url, **settings: exits.enter_context(
            closing(RedisFleet(url, *models, **settings))
        )


@pytest.fixture(params=["compiled", "python", "valkey"])
def new_fleet(request, use_core):
    """Makes fleets: in memory on each core, and on a shared store."""
    if request.param == "valkey":
        return request.getfixturevalue("redis_fleet")
    use_core(request.param)
    return LocalFleet


@pytest.fixture
def fleet(new_fleet):
    return new_fleet()


@pytest.fixture(scope="session")
def smol_folder():
    return find_folder(SMOL)


@pytest.fixture
def service():
    with ThreadService() as running:
        yield running


@pytest.fixture
def socket_path():
    """A socket's path may have about 100 characters, which `tmp_path` can exceed."""
    with TemporaryDirectory() as folder:
        yield Path(folder, "socket")


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The files of a self-signed certificate for 127.0.0.1, and of its key."""
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem"))
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key


@pytest.fixture
def own():
    """Enters a context for the rest of the test."""
    with ExitStack() as exits:
        yield exits.enter_context
