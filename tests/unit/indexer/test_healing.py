"""Streams that lost the start of a prompt, and what gives it back."""

import base64

import pytest

from kvindex import Index
from tests.support.recorded import lines_of
from tests.support.wire import CLEARED, HASHES, PROMPT, blocks, removed, stored


@pytest.mark.parametrize("peer_first", [True, False])
def test_a_peers_key_places_the_children_and_vouches_for_the_prefix(fleet, peer_first):
    sends = [lambda: fleet.send(blocks(0, 2), pod="peer"), lambda: fleet.send(blocks(2, 3), seq=9)]
    for send in sends if peer_first else reversed(sends):
        send()
    fleet.send(blocks(3, 4))
    status = fleet.status()
    assert (fleet.row().cached_tokens, fleet.row().exact, status.orphans, status.blocks) == (
        16,
        False,
        0,
        {"gpu": 2},
    )
    assert fleet.cached([0, *PROMPT[1:]]) == {}
    fleet.send(removed(*HASHES), pod="peer")
    fleet.send(removed(14, 13))
    assert fleet.cached() == {"a": 8}
    fleet.send(removed(12))
    assert fleet.cached() == {}


def test_a_vouched_prefix_ends_with_a_clear(fleet):
    fleet.send(stored(), pod="peer")
    fleet.send(blocks(2, 4), seq=9)
    fleet.send(CLEARED)
    assert (fleet.cached(), fleet.status().state) == ({"peer": 16}, "live")


def test_a_vouched_prefix_outlasts_its_writer_and_the_peer(redis_fleet):
    fleet = redis_fleet()
    fleet.send(stored(), pod="peer")
    fleet.send(blocks(2, 4), seq=9)
    fleet.send(CLEARED, pod="peer")
    fleet.hand_over()
    fleet.until(lambda: fleet.index.find("a", 0))
    fleet.send(removed(14))
    assert fleet.cached() == {"a": 12}


def test_no_prefix_is_assumed_once_the_children_have_gone(fleet):
    fleet.send(blocks(2, 4), removed(14, 13, 12), seq=9)
    fleet.send(stored(), pod="peer")
    assert fleet.cached() == {"peer": 16}


def test_only_a_stream_that_lost_history_borrows_and_only_from_its_own_model_and_scheme(fleet):
    fleet.send(stored(), pod="peer")
    fleet.send(blocks(2, 4), pod="whole")
    fleet.send(blocks(2, 4), pod="other model", model="other", seq=9)
    fleet.send(stored([13], PROMPT[8:11], parent=12, size=3), pod="other scheme", seq=9)
    assert [status.orphans for status in fleet.statuses()] == [2, 1, 0, 2]


@pytest.mark.parametrize("settings", [{}, {"full_reports": True}])
def test_a_full_report_adds_only_the_blocks_that_a_partial_stream_lacks(new_fleet, settings):
    fleet = new_fleet(settings)
    fleet.send(blocks(2, 4), seq=9)
    fleet.send(blocks(0, 3))
    assert (fleet.cached(), fleet.status().orphans) == ({"a": 16}, 0)
    fleet.send(removed(13))
    assert fleet.cached() == {"a": 8}


def test_after_a_clear_no_store_is_taken_for_a_report(fleet):
    fleet.send(CLEARED, blocks(0, 2), stored(), removed(11, 12), seq=9)
    assert (fleet.cached(), fleet.status().state) == ({"a": 16}, "live")


def _answers_after_joining_late(has_peer):
    _, *lines = lines_of("dense")
    index, answers = Index(), []
    pod = next(line["pod"] for line in lines if line["type"] == "query")
    for line in (line for line in lines if pod in line.get("pod", line.get("topic"))):
        if line["type"] == "message":
            payload = base64.b64decode(line["payload"])
            if has_peer:
                index.apply("kv@peer@m", line["seq"], payload)
            if line["seq"] >= 5:
                index.apply("kv@late@m", line["seq"], payload)
        elif (
            line["type"] == "query"
            and line["cached_tokens"]
            and "late" in [each.pod for each in index.pods()]
        ):
            (row,) = index.score(line["token_ids"], pods=["late"]).pods
            assert row.cached_tokens <= line["cached_tokens"]
            answers.append(row.cached_tokens == line["cached_tokens"])
    return answers


def test_a_real_engines_hits_come_back_with_a_peer_and_are_never_overstated():
    alone, helped = (_answers_after_joining_late(has_peer) for has_peer in (False, True))
    assert sum(alone) < 0.5 * len(alone) < 0.9 * len(helped) < sum(helped)
