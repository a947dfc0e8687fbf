"""Publishers other than a plain engine, and two that share a name."""

import pytest

from kvindex.app.tools.publisher import Publisher
from tests.integration.test_capture_scores import play
from tests.support.recorded import lines_of
from tests.support.service import ThreadService, wait_for
from tests.support.wire import CLEARED, PROMPT, as_array, as_sglang, blocks, stored


def row(service, pod="a"):
    (found,) = service.score(model="m", token_ids=PROMPT, pods=[pod])["pods"]
    return found["cached_tokens"], found["exact"]


def findings(service):
    return {
        finding["code"]: finding["names"] for finding in service.http.get("/v1/overview").json()["findings"]
    }


@pytest.mark.parametrize("name", ["llmd_sim_arrays", "llmd_sim_maps"])
def test_llmds_simulator_is_followed_from_its_message_1(service, name):
    shortfalls = []
    for line in play(service, lines_of(name)):
        (found,) = service.score(**line["request"], token_ids=line["token_ids"], pods=[line["pod"]])["pods"]
        assert found["exact"] or found["state"] == "unknown"
        shortfalls.append(line["cached_tokens"] - found["cached_tokens"])
    # Unlike an engine, it also counts the blocks that follow an evicted one, as it did for one prompt.
    assert (len(shortfalls), shortfalls.count(0), min(shortfalls)) == (60, 59, 0)


def test_sglangs_owner_is_no_part_of_the_model(service):
    for restarts, digit in enumerate("0f"):
        publisher = service.publisher(f"kv@a@m/owner/{digit * 64}")
        publisher.publish([as_sglang(stored())])
        service.wait_for_pod("a", model="m", restarts=restarts, last_seq=0)
        wait_for(lambda: row(service) == (16, True), "an exact hit")
        publisher.close()


@pytest.mark.parametrize("model", ["m/owner/abc", f"m/owner/{'g' * 64}", f"m/owner/{'0' * 64}/v2"])
def test_a_model_may_look_a_little_like_an_owner(service, model):
    service.publisher(f"kv@a@{model}").publish([stored()])
    assert service.wait_for_pod("a", last_seq=0)["model"] == model


@pytest.mark.parametrize("order", [1, -1])
def test_an_ipv6_pod_goes_by_both_spellings(service, order):
    pod, name = ["fd00:10:244::7:8000", "[fd00:10:244::7]:8000"][::order]
    service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@m").publish([stored()]))
    assert row(service, name) == (16, True)
    assert row(service, name.replace("8000", "8001")) == (0, False)
    body = {"model": "m", "token_ids": PROMPT}
    assert not service.http.post("/v1/route", json=body | {"loads": {name: 1}}).json()["warnings"]
    assert service.http.post("/v1/claims", json=body | {"pod": name}).is_success
    report = {"pod": name, "predicted_cached_tokens": 16, "prompt_tokens": 17, "cached_tokens": 16}
    assert service.http.post("/v1/feedback", json=report).is_success


@pytest.mark.parametrize("spell", [dict, as_array, as_sglang])
def test_an_engine_whose_message_0_was_missed_has_been_joined_late(service, spell):
    publisher = service.publisher("kv@a@m")
    publisher.next_seq = 1
    publisher.publish([spell(stored(tokens=[2**20 + id for id in PROMPT[:16]]))])
    assert service.wait_for_pod("a", last_seq=1)["state"] == "partial"


def test_two_publishers_with_one_name_are_named_and_never_exact(service):
    first, second = service.publisher("kv@a@m"), service.publisher("kv@a@m")
    service.wait_for_pod("a", last_seq=first.publish([stored()]))
    second.publish([blocks(0, 2)])
    service.wait_for_pod("a", restarts=1)
    assert row(service) == (8, False)
    assert findings(service) == {"publishers_clash": ["a"]}
    # The number fits, but the blocks are another engine's.
    service.wait_for_pod("a", last_seq=first.publish([blocks(2, 3)]))
    second.close()
    wait_for(lambda: "two connected" not in str(service.pods()), "the end of the clash")
    assert row(service) == (12, False)
    assert findings(service) == {"publishers_clash": ["a"]}
    service.wait_for_pod("a", last_seq=first.publish([CLEARED, stored()]))
    assert row(service) == (16, True)


def test_a_restart_is_exact_once_the_old_connection_has_ended(service):
    old, new = service.publisher("kv@a@m"), service.publisher("kv@a@m")
    service.wait_for_pod("a", last_seq=old.publish([stored()]))
    new.publish([blocks(0, 2)])
    service.wait_for_pod("a", restarts=1)
    old.close()
    assert wait_for(lambda: row(service) == (8, True), "an exact hit")


def test_ranks_of_one_pod_do_not_clash(service):
    for rank in (0, 1):
        service.publisher("kv@a@m", rank).publish([stored()])
        service.wait_for_pod("a", dp_rank=rank, last_seq=0)
    assert [each["exact"] for each in service.score(model="m", token_ids=PROMPT)["pods"]] == [True, True]


def test_one_engine_that_is_reached_in_two_ways_is_no_clash():
    publisher = Publisher("kv@a@m")
    with ThreadService(f"--connect={publisher.endpoint}") as service:
        publisher.wait_for_subscriber()
        publisher.also_connect(service.endpoint)
        publisher.wait_for_subscriber()
        for end in range(1, 5):
            publisher.publish([blocks(end - 1, end)])
            wait_for(
                lambda end=end: service.metric("kvindex_stream_redeliveries_total") == end, "both copies"
            )
        assert row(service) == (16, True)
    publisher.close()
