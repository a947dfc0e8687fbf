"""Changes that a running service finds, with the detector's clock in the test's hands."""

import json
import time
from contextlib import ExitStack
from itertools import groupby
from types import SimpleNamespace

import pytest

from kvindex.app.monitoring import changes
from tests.support.commands import kvindex
from tests.support.incidents import Scene, requests
from tests.support.service import ThreadService, wait_for


@pytest.fixture
def play(monkeypatch):
    clock = SimpleNamespace(**vars(time), now=0.0, readings=0)

    def monotonic():
        clock.readings += 1
        return clock.now

    clock.monotonic = monotonic
    monkeypatch.setattr(changes, "time", clock)
    monkeypatch.setattr(changes, "_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(changes, "_SHARE", 100)
    monkeypatch.setattr(changes, "_MOST_SAVED_SECONDS", 100)

    def play(service, scene):
        engine = service.publisher("kv@a@m")
        for period, some in groupby(requests(scene), lambda request: request.t // 5):
            clock.now = 5 * period
            numbers = [engine.publish(batch) for request in some for batch in request.batches]
            service.wait_for_pod("a", last_seq=numbers[-1])
            wait_for(lambda after=clock.readings + 3: clock.readings >= after, "the detector's turn")

    return play


def findings(service):
    return service.http.get("/v1/overview").json()["findings"]


@pytest.mark.parametrize("is_split", [False, True])
def test_doctor_names_a_timestamp_by_its_token_and_shows_no_text(play, valkey, is_split, tmp_path):
    with ExitStack() as exits:
        if is_split:
            store = f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"
            ingest = exits.enter_context(ThreadService(*store, "--role=ingest"))
            asked = exits.enter_context(ThreadService(*store, "--role=score"))
        else:
            ingest = asked = exits.enter_context(ThreadService())
        play(ingest, Scene(seconds=150, pods=1, blocks=600, stamp=90, stamp_lead=b"secret"))
        wait_for(lambda: findings(asked), "a finding")
        result = kvindex("doctor", "--url", asked.url, "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (finding["code"], finding["names"]) == ("prefix_churn", ["m"])
    assert "near token 46," in finding["message"]
    assert "secret" not in result.stdout


def test_doctor_names_eviction_pressure(play):
    with ThreadService() as service:
        play(service, Scene(seconds=160, pods=1, blocks=600, flood=100))
        assert [finding["code"] for finding in findings(service)] == ["eviction_pressure"]


def test_a_change_that_has_ended_is_cured_in_time(play):
    with ThreadService() as service:
        play(service, Scene(seconds=240, pods=1, blocks=600, stamp=70, unstamp=120))
        assert findings(service)[0]["message"].endswith("and has ended.")
        assert service.http.get("/v1/overview?since=10").json()["findings"] == []
