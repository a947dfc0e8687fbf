"""The service's stop, and the failures of its background work."""

import signal
import socket
from pathlib import Path

import pytest

from kvindex.app.snapshots import Snapshots
from kvindex.indexer.ingest.ingestor import Ingestor
from tests.support.redis_servers import Server
from tests.support.rolling import roll
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import PROMPT, stored


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_no_request_fails_in_a_rolling_restart(is_shared):
    with Server() as server:
        outcomes, statuses = roll(server.url if is_shared else "memory", num_callers=4, drain_seconds=2)
    assert (list(outcomes), statuses) == (["answered"], [0, 0])


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_replica_that_drains_is_not_ready_but_serves_and_then_saves(tmp_path, stop):
    snapshot = tmp_path / "snapshot"
    with RunningService("--drain-seconds=600", f"--snapshot={snapshot}") as service:
        engine = service.publisher("kv@a@m")
        assert "connection" not in service.http.post("/v1/score", json={"token_ids": PROMPT}).headers
        service.process.send_signal(stop)
        service.wait_for_line("stopping")
        assert service.http.get("/readyz").json()["error"]["code"] == "not_ready"
        service.wait_for_pod("a", last_seq=engine.publish([stored()]))
        scored = service.http.post("/v1/score", json={"token_ids": PROMPT})
        assert scored.json()["pods"][0]["cached_tokens"] == 16
        for response in (scored, service.http.get("/healthz"), service.http.get("/v1/snapshot")):
            assert (response.status_code, response.headers["connection"]) == (200, "close")
        service.process.send_signal(stop)
        assert service.process.wait(30) == 0
    with ThreadService(f"--snapshot={snapshot}") as successor:
        assert successor.wait_for_pod("a")["blocks"] == {"gpu": 4}


def test_a_collector_that_stalls_does_not_keep_the_service_from_ending():
    with socket.create_server(("127.0.0.1", 0)) as collector:
        flag = f"--otel-endpoint=http://127.0.0.1:{collector.getsockname()[1]}"
        with RunningService(flag, environment={"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"}) as service:
            for _ in range(50):  # Each of their spans would be waited for, for seconds.
                service.score(token_ids=PROMPT)
            service.process.terminate()
            assert service.process.wait(20) == 0


def test_work_that_fails_is_logged_counted_and_restarted(tmp_path, monkeypatch, caplog):
    save, failures = Snapshots.save, [OSError(24, "Too many open files"), ValueError("a prompt")]

    async def save_or_fail(snapshots):
        if failures:
            raise failures.pop()
        await save(snapshots)

    monkeypatch.setattr(Snapshots, "save", save_or_fail)
    with ThreadService(f"--snapshot={tmp_path / 'snapshot'}", "--snapshot-seconds=0.01") as service:
        wait_for(Path(tmp_path, "snapshot").exists, "a save")
        assert 'kvindex_task_restarts_total{task="snapshots"} 2.0' in service.http.get("/metrics").text
    assert "'snapshots' failed, and is restarted: Too many open files" in caplog.text
    assert "a prompt" not in caplog.text


def test_the_service_ends_if_ingest_fails(monkeypatch):
    async def fail(_):
        raise RuntimeError("no more events")

    monkeypatch.setattr(Ingestor, "run", fail)
    with pytest.raises(BaseExceptionGroup) as caught, ThreadService():
        pass
    assert caught.group_contains(RuntimeError, match="no more events")
