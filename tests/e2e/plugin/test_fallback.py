"""The picker routes whatever becomes of kvindex, and says why it had no scores."""

import signal

import pytest

from tests.support.picker import RunningPicker, shipped_config
from tests.support.picker_fleet import MODEL, Fleet
from tests.support.picks import count, new_ids, pick, wait_for_count
from tests.support.refusal import SECRET
from tests.support.service import wait_for

_REQUESTS = 40


def assert_routes_evenly(picker, fleet, prompt, cause):
    scored = count(picker, "scores")
    assert {pick(picker, prompt) for _ in range(_REQUESTS)} == fleet.pods.keys()
    assert count(picker, "scores") == scored
    assert count(picker, "scores", cause) >= 5
    assert count(picker, "scores", cause) + count(picker, "scores", "paused") == _REQUESTS
    assert picker.log.count(f'"outcome":"{cause}"') == 1


def test_with_kvindex_killed_it_keeps_routing(own, start_picker):
    fleet, prompt = own(Fleet(["decode"] * 2)), new_ids("killed")
    picker, holder = start_picker(fleet), next(iter(fleet.pods.values()))
    holder.serve(prompt)
    assert pick(picker, prompt) == holder.name
    fleet.service.process.kill()
    fleet.service.process.wait()
    assert_routes_evenly(picker, fleet, prompt, "unreachable")


def test_with_kvindex_frozen_it_keeps_routing_and_steers_again_afterwards(own, start_picker):
    fleet, prompt = own(Fleet(["decode"] * 2)), new_ids("frozen")
    picker, holder = start_picker(fleet, timeout="250ms"), next(iter(fleet.pods.values()))
    holder.serve(prompt)
    fleet.service.process.send_signal(signal.SIGSTOP)
    assert_routes_evenly(picker, fleet, prompt, "timeout")
    assert count(picker, "scores", "paused") > 0
    fleet.service.process.send_signal(signal.SIGCONT)
    assert wait_for(lambda: {pick(picker, prompt) for _ in range(10)} == {holder.name}, "steering")


def test_prefill_stays_remote_while_kvindex_is_away(own, start_picker):
    fleet = own(Fleet(["prefill", "decode"]))
    picker = start_picker(fleet, "prefill-decode")
    fleet.service.process.kill()
    with picker.gateway.route({"model": MODEL, "prompt": new_ids("away")}) as exchange:
        assert [exchange.prefill_pod, exchange.pod] == list(fleet.pods)


def test_what_kvindex_cannot_score_is_routed_and_counted_and_never_logged(pool, start_picker):
    picker = start_picker(pool)
    assert pick(picker, SECRET, "/v1/images/generations") in pool.pods
    assert count(picker, "scores", "unsupported") == 1

    part = {"type": SECRET, "text": SECRET}
    with picker.gateway.route(
        {"model": MODEL, "messages": [{"role": "user", "content": [part]}]}
    ) as exchange:
        assert exchange.pod in pool.pods
    assert count(picker, "scores", "refused") == 1

    assert pick(picker, [987_654_321] * 8, model="nobody-serves-this") in pool.pods
    assert picker.metric("kvindex_plugin_warnings_total", code="unknown_model") == 1
    assert '"outcome":"refused"' in picker.log
    assert SECRET not in picker.log
    assert "987654321" not in picker.log


def test_a_claim_on_a_pod_that_has_sent_nothing_is_counted_apart(own):
    fleet = own(Fleet(["decode"] * 2))
    cold = list(fleet.pods)[1]
    fleet.service.http.delete(f"/v1/pods/{cold}").raise_for_status()
    picker = own(
        RunningPicker(shipped_config("one-pool", url=fleet.service.url, timeout="30s"), fleet.endpoints[1:])
    )
    assert pick(picker, new_ids("cold")) == cold
    wait_for_count(picker, "claims", 1, "unknown_pod")
    assert picker.metric("kvindex_plugin_warnings_total", code="unknown_pod") == 1
    assert "A call to kvindex failed" not in picker.log


def test_the_key_comes_from_the_environment_and_is_never_logged(own, start_picker):
    fleet = own(Fleet(["decode"], f"--api-key={SECRET}"))
    for key, outcome in ((SECRET, "ok"), (f"not-{SECRET}", "unauthorized")):
        picker = start_picker(fleet, environment={"KVINDEX_API_KEY": key})
        assert pick(picker, new_ids("key")) in fleet.pods
        assert count(picker, "scores", outcome) == 1
        assert SECRET not in picker.log


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"url": "kvindex:8080"}, "url: needs the form"), ({"shadows": True}, 'unknown field "shadows"')],
)
def test_bad_parameters_stop_the_picker_and_name_the_cause(parameters, cause):
    with pytest.raises(RuntimeError, match="status 1") as raised:
        RunningPicker(shipped_config("one-pool", **{"url": "http://127.0.0.1:1", **parameters}), [])
    assert cause in str(raised.value).splitlines()[-1]
