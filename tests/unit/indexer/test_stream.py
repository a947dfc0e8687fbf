"""Restarts, gaps and limits."""

import pytest

from kvindex.indexer.events.cursor import RECENT
from kvindex.indexer.events.decode import MAX_EVENTS
from kvindex.indexer.index.ledger import waiting
from tests.support.wire import CLEARED, PROMPT, blocks, removed, stored, tokenless


@pytest.mark.parametrize(("first_seen", "state"), [(0, "live"), (2, "partial")])
@pytest.mark.parametrize("age", [5, 3 * RECENT])
def test_a_restart_drops_old_blocks_even_if_its_first_messages_are_lost(fleet, age, first_seen, state):
    fleet.send(stored(), tokenless(14))
    for _ in range(age):
        fleet.send()
    fleet.send(blocks(0, 1), seq=first_seen)
    status = fleet.status()
    assert fleet.cached() == {"a": 4}
    assert (status.state, status.last_seq, status.restarts, status.blocks) == (
        state,
        first_seen,
        1,
        {"gpu": 1},
    )


def test_a_redelivery_from_long_ago_is_told_by_its_time(fleet):
    again = fleet.send(stored())
    for _ in range(3 * RECENT):
        fleet.send()
    again()
    fleet.send(removed(14))
    assert (fleet.cached(), fleet.status().restarts) == ({"a": 12}, 0)


def test_a_restarted_engine_may_change_its_block_size_and_model(fleet):
    fleet.send(stored())
    fleet.send(stored(range(5), size=3), seq=0, model="new")
    assert (fleet.cached(model="new"), fleet.status().block_size) == ({"a": 15}, 3)
    assert list(fleet.warnings(model="m")) == ["unknown_model"]


def test_a_jump_keeps_the_blocks_and_is_admitted_until_a_clear(fleet):
    fleet.send(stored())
    fleet.send(seq=5)
    row = fleet.row()
    assert (row.cached_tokens, row.state, row.exact, fleet.status().gaps) == (16, "partial", False, 1)
    assert "lost" in fleet.warnings([1, 2, 3, 4, 5])["approximate"]
    fleet.send(CLEARED, blocks(0, 1))
    assert (fleet.row().cached_tokens, fleet.row().state, fleet.row().exact) == (4, "live", True)


def test_a_clear_does_not_vouch_for_a_tier_that_it_leaves_alone(fleet):
    fleet.send(stored(), tokenless(11))
    fleet.send(CLEARED, seq=5)
    assert (fleet.row().tiers, fleet.status().state) == ({"cpu": 4}, "partial")


def test_joining_late_is_partial(fleet):
    fleet.send(stored(), seq=40)
    assert (fleet.status().state, fleet.status().gaps) == ("partial", 0)


def test_an_unreadable_message_is_never_taken_for_a_restart(fleet):
    fleet.send(stored())
    fleet.send_payload(b"junk", seq=0)
    fleet.send_payload(b"junk", seq=1)
    fleet.send(removed(14), seq=1)
    assert (fleet.cached(), fleet.status().restarts) == ({"a": 12}, 0)


def test_an_unreadable_message_is_counted_against_the_rank_that_it_follows(fleet):
    fleet.send(rank=0)
    fleet.send(rank=1)
    fleet.send(rank=1)
    fleet.send_payload(b"junk", rank=1)
    assert [fleet.status(rank=rank).rejected for rank in (0, 1)] == [0, 1]


def test_a_disconnected_stream_gets_no_credit_but_loses_nothing(fleet):
    fleet.send(stored())
    fleet.set_contact("a", "down")
    assert (fleet.row().cached_tokens, fleet.row().state) == (0, "down")
    fleet.set_contact("a", "heard")
    assert (fleet.row().cached_tokens, fleet.row().state) == (16, "live")


def test_a_reused_slot_inherits_nothing(fleet):
    many = list(range(4 * 20_000))
    fleet.send(stored(range(20_000), many))
    fleet.send(CLEARED)
    assert fleet.index.table.needs_sweep
    for i in range(300):
        fleet.send(blocks(0, 1), pod=f"new-{i}")
        assert fleet.cached(many) == {}
    assert (fleet.index.table.entries, len(fleet.index.table._table)) == (300, 1)


def test_a_large_clear_gathers_its_keys_in_slices_and_its_journal_gives_them_all(fleet):
    fleet.send(stored(range(20_000), list(range(4 * 20_000))))
    (stream,) = fleet.index.streams_of("a")
    tables = stream.ledger.tables
    ((place, holder),) = tables.holders.items()
    keys, journal = holder.blocks.dump()[1], tables.start_journal()
    fleet.send(CLEARED)
    retired, _ = journal.retired[place]
    assert sum(map(len, retired.reclaimed)) < len(keys) / 2
    assert sorted(key for some in retired for key in some) == sorted(keys)
    assert fleet.index.table.entries == 0


def test_a_full_index_refuses_stores_and_says_so(new_fleet):
    fleet = new_fleet(max_blocks=6)
    fleet.send(stored(), pod="a")
    fleet.send(blocks(0, 2), blocks(2, 4), pod="b")
    assert fleet.cached() == {"a": 16, "b": 8}
    assert [(s.state, s.rejected) for s in fleet.statuses()] == [("live", 0), ("partial", 1)]


def test_streams_past_the_limit_are_admitted_in_every_reply(new_fleet):
    fleet = new_fleet(max_streams=1)
    fleet.send(stored(), pod="a")
    fleet.send(stored(), pod="b")
    assert fleet.cached() == {"a": 16}
    assert "limit" in fleet.warnings()["approximate"]


def test_a_stream_cannot_have_endless_groups(fleet):
    fleet.send(*(blocks(0, 1, group_idx=i) for i in range(300)))
    assert (fleet.status().rejected, fleet.status().state) == (44, "partial")


def test_orphans_past_the_bound_stay_counted(fleet, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITING_BYTES", 1000)
    fleet.send(blocks(1, 4), stored([9], parent=8), blocks(0, 1))
    assert (fleet.row().cached_tokens, fleet.row().exact, fleet.status().orphans) == (4, False, 4)


def test_a_long_chain_of_waiting_stores_resolves(fleet):
    prompt = list(range(4 * 3000 + 1))
    for i in reversed(range(3000)):
        fleet.send(stored([i + 1], prompt[4 * i : 4 * i + 4], parent=i or None))
    assert fleet.cached(prompt) == {"a": 12_000}


def test_logs_hold_no_token_ids(fleet, caplog):
    caplog.set_level("DEBUG")
    fleet.send(stored([1], [987_654, 987_654, -987_654]), stored([1], [987_654]), [987_654], [[987_654]])
    fleet.send(stored([1], lookahead_token_ids=[[-987_654]]), pod="b")
    assert "skipped" in caplog.text
    assert "987654" not in caplog.text
    assert fleet.cached(PROMPT) == {}


def test_many_clears_in_one_batch_use_no_more_slots(fleet):
    fleet.send(*[stored(), CLEARED] * 500, stored())
    assert (fleet.cached(), fleet.index.table.new_slot()) == ({"a": 16}, 1)


def test_a_full_index_has_room_again_right_after_a_clear(new_fleet):
    fleet, many = new_fleet(max_blocks=5000), list(range(20_001))
    fleet.send(stored(range(5000), many[:-1]))
    fleet.send(CLEARED, stored(range(5000), many[:-1]))
    assert (fleet.cached(many), fleet.status().state) == ({"a": 20_000}, "live")


@pytest.mark.parametrize(
    ("events", "rejected"),
    [
        ([CLEARED] * (MAX_EVENTS + 1), 1),
        ([None] * 50_000, 1001),
        ([stored([9], extra_keys=[["x" * 2**22]])], 1),
    ],
    ids=["events", "bad events", "extra keys"],
)
def test_the_work_that_one_batch_can_cause_is_bounded(fleet, events, rejected):
    fleet.send(stored())
    fleet.send(*events)
    assert (fleet.cached(), fleet.status().rejected, fleet.status().state) == ({"a": 16}, rejected, "partial")


def test_junk_invents_no_model(fleet):
    fleet.send(stored())
    fleet.send_payload(b"junk", pod="x", model="other")
    assert (fleet.cached(model=None), fleet.status("x").rejected) == ({"a": 16}, 1)


def test_junk_that_either_rank_may_have_sent_puts_both_in_doubt_until_they_speak(fleet):
    for rank in (0, 1):
        fleet.send(stored(), rank=rank)
    fleet.send_payload(b"junk", rank=1)
    assert [row.exact for row in fleet.rank().pods] == [False, False]
    for rank in (0, 1):
        fleet.send(rank=rank)
    assert [row.exact for row in fleet.rank().pods] == [True, False]


def test_a_tier_that_shows_only_after_a_clear_is_still_missing_its_history(fleet):
    fleet.send(CLEARED, stored(), seq=50)
    assert fleet.status().state == "live"
    fleet.send(tokenless(11))
    assert fleet.status().state == "partial"


def test_a_stream_is_partial_only_while_it_is_behind(fleet):
    for pod in ("late", "level"):
        fleet.send(stored(), pod=pod)
    late, _ = fleet.index.streams()
    fleet.call(late.set_behind, True)
    assert [status.state for status in fleet.statuses()] == ["partial", "live"]
    fleet.call(late.set_behind, False)
    assert fleet.warnings() == {}


def test_the_warning_of_streams_left_out_ends_when_there_is_room_again(new_fleet):
    fleet = new_fleet(max_streams=1)
    fleet.send(stored())
    fleet.send(stored(), pod="b")
    assert "past the limit" in fleet.warnings()["approximate"]
    fleet.remove("a")
    fleet.send(stored(), pod="b", seq=0)
    assert fleet.cached() == {"b": 16}
    assert fleet.warnings() == {}


def test_the_warning_of_streams_left_out_stays_while_the_index_is_full(new_fleet):
    fleet = new_fleet(max_streams=1)
    fleet.send(stored())
    fleet.send(stored(), pod="b")
    fleet.call(fleet.index.note_room)
    assert "past the limit" in fleet.warnings()["approximate"]
