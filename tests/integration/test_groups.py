"""Routing groups, on every route and both stores."""

import secrets
from array import array
from contextlib import closing

import pytest

from kvindex._bodies import PACKED
from kvindex.app.settings import Settings
from kvindex.app.tools.publisher import Publisher
from kvindex.errors import SettingError
from kvindex.indexer.ingest.sources import parse_connect
from tests.support.routed_fleet import new_prompt
from tests.support.service import ThreadService
from tests.support.wire import stored

PROMPT = new_prompt(33)
WORKER = "dynamo/red/1/0"
GROUPS = {"10.0.0.1:80": "red", WORKER: None, "10.0.0.1": "blue", "loner": None}
RED = {"10.0.0.1:80", WORKER}


class Teams:
    """Pods of two groups and of none, which all hold PROMPT."""

    def __init__(self, own, store=None, *flags):
        if store:
            flags = f"--store={store.url}", f"--store-prefix=t{secrets.token_hex(4)}"
        self.writer = own(ThreadService(*flags))
        self.scorer = own(ThreadService(*flags, "--role=score")) if store else self.writer
        self.engines = {pod: own(closing(Publisher(""))) for pod in GROUPS}
        for pod, engine in self.engines.items():
            self.put(pod, GROUPS[pod])
            engine.wait_for_subscriber()
            self.scorer.wait_for_pod(pod, last_seq=engine.publish([stored([1, 2], PROMPT[:32], size=16)]))

    def put(self, pod, group):
        body = {"endpoint": self.engines[pod].endpoint, "pod": pod, "model": "m", "group": group}
        self.writer.http.post("/v1/pods", json=body).raise_for_status()

    def ask(self, path, group="red", **fields):
        prompt = {} if "prompt" in fields else {"token_ids": PROMPT}
        return self.scorer.http.post(path, json={"routing_group": group, **prompt, **fields})


@pytest.fixture(params=["memory", "valkey"])
def teams(request, own):
    return Teams(own, request.getfixturevalue("valkey") if request.param == "valkey" else None)


def pods_of(reply):
    return {row["pod"] for row in reply.raise_for_status().json()["pods"]}


def test_every_route_keeps_to_the_group(teams):
    teams.ask("/v1/claims", "blue", pod="10.0.0.1", token_ids=PROMPT + new_prompt(64)).raise_for_status()
    for path in ("/v1/score", "/v1/explain", "/v1/route"):
        assert pods_of(teams.ask(path)) == RED
        assert pods_of(teams.ask(path, prompt=[PROMPT, PROMPT + new_prompt(5)])) == RED
        packed = b'{"routing_group": "red"}\n' + array("I", PROMPT).tobytes()
        assert pods_of(teams.scorer.http.post(path, content=packed, headers={"Content-Type": PACKED})) == RED
        assert pods_of(teams.ask(path, None)) == set(GROUPS)
    assert set(teams.ask("/score_completions", prompt=PROMPT, model="m").json()) == RED
    assert teams.ask("/query", model_name="m").json()["scores"] == {"1": {"0": 32}}
    assert teams.ask("/query", "blue", model_name="m").status_code == 404
    picks = [teams.ask("/v1/route", token_ids=new_prompt(64), hold_seconds=60).json() for _ in range(12)]
    assert {pick["pod"] for pick in picks} == RED


def test_another_groups_claim_earns_no_row(teams):
    prompt = new_prompt(64)
    teams.ask("/v1/claims", None, pod="loner", token_ids=prompt, hold_seconds=60).raise_for_status()
    assert pods_of(teams.ask("/v1/score", None, token_ids=prompt)) == {"loner"}
    assert pods_of(teams.ask("/v1/score", token_ids=prompt)) == set()


def test_pods_with_a_group_gives_those_in_both(teams):
    for path in ("/v1/score", "/v1/explain", "/v1/route"):
        reply = teams.ask(path, pods=[WORKER, "10.0.0.1", "loner", "stranger"])
        assert pods_of(reply) == {WORKER}
        assert "10.0.0.1, loner, stranger, so they are left out" in reply.text
    assert teams.ask("/v1/route", pods=["loner"]).status_code == 503
    refusal = teams.ask("/v1/claims", pod="loner")
    assert (refusal.status_code, "'red'" in refusal.text) == (400, True)


def test_an_unknown_group_is_named_and_never_means_all(teams):
    for fields in (
        {},
        {"pods": list(GROUPS)},
        {"prompt": [PROMPT, PROMPT]},
        {"model": "x", "pods": ["loner"]},
    ):
        for path in ("/v1/score", "/v1/explain"):
            reply = teams.ask(path, "green", **fields).json()
            assert reply["pods"] == []
            assert "'green'" in {each["code"]: each["message"] for each in reply["warnings"]}["unknown_group"]
        refusal = teams.ask("/v1/route", "green", **fields)
        assert (refusal.status_code, "'green'" in refusal.text) == (503, True)
    for bad in ("", 7, "g" * 600):
        assert teams.ask("/v1/score", bad).status_code == 400


def test_a_pod_changes_its_group_and_keeps_its_blocks(teams):
    assert pods_of(teams.ask("/v1/score")) == RED
    for pod, group in (("loner", "red"), ("10.0.0.1:80", None)):
        teams.put(pod, group)
        teams.scorer.wait_for_pod(pod, routing_group=group, state="live")
    assert pods_of(teams.ask("/v1/score")) == {"loner", WORKER}


def test_groups_outlive_a_restart_from_a_snapshot(own, tmp_path):
    flag = f"--snapshot={tmp_path / 'snapshot'}"
    teams = Teams(own, None, flag)
    teams.writer.stop()
    teams.scorer = own(ThreadService(flag))
    assert pods_of(teams.ask("/v1/score")) == RED


@pytest.mark.parametrize(
    ("options", "cause"),
    [("group=", "group needs a value"), ("rank=-1", "rank must be"), (f"pod={WORKER},group=b", "'red', not")],
)
def test_a_bad_option_of_connect_is_named(options, cause):
    with pytest.raises(SettingError, match=cause):
        parse_connect(f"tcp://127.0.0.1:1,{options}")


@pytest.mark.parametrize(
    ("engines", "cause"),
    [
        (["a:1,group="], "group needs"),
        (["a:1,team=x"], "only group="),
        (["a:1,group=x", "a:1"], "two groups"),
    ],
)
def test_a_bad_option_of_engine_is_named(engines, cause):
    with pytest.raises(SettingError, match=cause):
        Settings(engine=engines).engine_groups()
