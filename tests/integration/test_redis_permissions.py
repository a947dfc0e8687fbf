"""The rules in docs/redis.md allow all that kvindex sends to a store, and nothing else."""

import re
from contextlib import suppress

import pytest

from kvindex.indexer.backends.redis.schema import KeyNames
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.redis_servers import HASH_SLOTS, Cluster, Server
from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT, stored

PAGE = (ROOT / "docs" / "redis.md").read_text()
RULE, SENTINEL_RULE = re.findall(r"^ACL SETUSER (.*)$", PAGE.replace("PASSWORD", "p@ss:/"), re.MULTILINE)
LOGIN = "kvindex:p%40ss%3A%2F"


def commands_in(rule):
    return set(re.findall(r"\+([^\s`]+)", rule))


def alone(own, certificate):
    server = own(Server("unixsocket socket"))
    return f"unix://{LOGIN}@{server.folder}/socket?db=3", [server], f"{RULE} +select"


def without_eval(own, certificate):
    server = own(Server())
    return f"redis://{LOGIN}@127.0.0.1:{server.port}", [server], RULE.replace("+eval ", "+script|load ")


def resharding(own, certificate):
    """The table's hash slot is on its way from one node to the other."""
    nodes = own(Cluster(2)).nodes
    slot = nodes[0].ask("CLUSTER", "KEYSLOT", KeyNames("kvindex").table)
    source, target = nodes if slot < HASH_SLOTS // 2 else nodes[::-1]
    target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.ask("CLUSTER", "MYID"))
    source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.ask("CLUSTER", "MYID"))
    return f"redis://{LOGIN}@127.0.0.1:{source.port}", nodes, f"{RULE} +asking"


def by_sentinel_with_client_certificates(own, certificate):
    (cert, key), port, master_port = certificate, free_port(), free_port()
    tls = f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}", "tls-replication yes"
    master = own(Server(f"tls-port {master_port}", *tls))
    monitor = f"sentinel monitor kv 127.0.0.1 {master_port} 1"
    own(Server(f"tls-port {port}", *tls, monitor, is_sentinel=True)).ask(
        "ACL", "SETUSER", *SENTINEL_RULE.split()
    )
    options = f"ssl_ca_certs={cert}&ssl_certfile={cert}&ssl_keyfile={key}"
    login = "sentinel_username={}&sentinel_password={}".format(*LOGIN.split(":"))
    return f"valkeys+sentinel://{LOGIN}@127.0.0.1:{port}/kv?{options}&{login}", [master], RULE


def commands_run_by(servers):
    counts = [pair for server in servers for pair in server.client.info("commandstats").items()]
    return {name.removeprefix("cmdstat_") for name, count in counts if count["calls"]}


@pytest.mark.parametrize("set_up", [alone, without_eval, resharding, by_sentinel_with_client_certificates])
def test_two_replicas_are_refused_nothing_and_use_every_right(own, certificate, set_timing, set_up):
    set_timing(quiet_channel=0.1)
    url, servers, rule = set_up(own, certificate)
    for server in servers:
        server.ask("ACL", "SETUSER", *rule.split())
        server.ask("CONFIG", "RESETSTAT")
    with (
        ThreadService(f"--store={url}", "--role=ingest") as writer,
        ThreadService(f"--store={url}", "--role=score") as scorer,
    ):
        writer.publisher("kv@a@m").publish([stored()])
        scorer.wait_for_pod("a", last_seq=0)
        assert scorer.score(token_ids=PROMPT)["pods"][0]["cached_tokens"] == 16
        body = {"token_ids": [7] * 64, "hold_seconds": 60}
        claim_id = scorer.http.post("/v1/route", json=body).raise_for_status().json()["claim_id"]
        scorer.http.delete(f"/v1/claims/{claim_id}").raise_for_status()
        counts = {"predicted_cached_tokens": 16, "cached_tokens": 12, "prompt_tokens": 17}
        report = {"pod": "a", "predicted_prompt_tokens": 17, **counts}
        scorer.http.post("/v1/feedback", json=report).raise_for_status()
        scorer.http.get("/v1/overview").raise_for_status()
        scorer.http.delete("/v1/pods/a").raise_for_status()
        with suppress(TimeoutError):
            wait_for(lambda: commands_in(rule) <= commands_run_by(servers), "the rights", 20, 0.05)
    assert commands_in(rule) - commands_run_by(servers) == set()
    refused = {entry["object"] for server in servers for entry in server.client.acl_log()}
    assert refused == ({"eval"} if set_up is without_eval else set())


def test_the_page_names_each_command_in_the_source_so_that_rare_ones_are_allowed_too():
    files = (ROOT / "indexer" / "backends" / "redis").glob("*.*")
    source = "".join(path.read_text() for path in files)
    calls = re.findall(r"""(?:command|pack|redis\.p?call)\(\s*["']([A-Z]+)["'](?:, "([A-Z-]+)")?""", source)
    sent = {"|".join(filter(None, words)).lower() for words in calls}
    section = PAGE.partition("### Permissions")[2].partition("###")[0].replace("\\|", "|")
    assert commands_in(section) == sent | {"eval", "select"}  # These two are not packed by name.
