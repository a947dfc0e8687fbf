"""Streams with every kind of state, as they were saved in `formats/`, and what must come of them."""

from tests.support.wire import PROMPT, blocks, removed, stored, tokenless


def send_before(fleet):
    fleet.send(stored(), pod="a")
    fleet.send(blocks(3, 4), tokenless(12), removed(13), pod="a")
    fleet.send(stored([23, 24], PROMPT[8:16], parent=22), pod="waits", seq=7)
    fleet.send(stored(lora_name="sql", extra_keys=[["sql"]] * 4), pod="adapter")


def assert_goes_on(fleet):
    assert (fleet.cached(), fleet.cached(model="sql")) == ({"a": 8}, {"adapter": 16})
    fleet.send(tokenless(13), tokenless(14), removed(14), pod="a", seq=2)
    fleet.send(stored([21, 22]), pod="waits", seq=8)
    assert fleet.row(PROMPT).tiers == {"gpu": 12, "cpu": 4}
    assert (fleet.row().state, fleet.row(pod="waits").state) == ("live", "partial")
    assert fleet.row(pod="waits").cached_tokens == 16
