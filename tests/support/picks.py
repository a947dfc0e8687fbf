"""Requests for the picker, and its counts of what became of them."""

import random

from tests.support.picker_fleet import MODEL
from tests.support.service import wait_for

LASTING_CLAIMS = "--claim-seconds=600"


def new_ids(seed, count=512):
    return random.Random(seed).choices(range(49_152), k=count)


def pick(picker, prompt, path=None, **fields):
    """The pod for a request that no engine then serves."""
    with picker.gateway.route({"model": MODEL, "prompt": prompt, **fields}, path) as exchange:
        return exchange.pod


def keep_running(own, picker, prompt, **fields):
    """The pod for a request that has not ended, so that its claims last."""
    return own(picker.gateway.route({"model": MODEL, "prompt": prompt, **fields})).pod


def count(picker, call, outcome="ok"):
    return picker.metric(f"kvindex_plugin_{call}_total", outcome=outcome)


def wait_for_count(picker, call, expected, outcome="ok"):
    wait_for(lambda: count(picker, call, outcome) == expected, f"{expected} {call}: {outcome}", pause=0.02)
