"""What the llm-d plugin adds to a request of 8k token ids.

Two real pickers, alike but for the plugin, get the same requests in turn over ext-proc. The time runs from
opening the stream to reading the pick. kvindex is real, and all 8 pods hold the prompt.
"""

import json
import random
import time
from collections.abc import Mapping, Sequence
from statistics import median, quantiles
from typing import Any

from harness.picker import RunningPicker, shipped_config
from harness.picker_fleet import MODEL, Fleet

_PROMPT_TOKENS = 8192
_NEW_TOKENS = 256
_PODS = 8
_REQUESTS = 2000
_WARM_UP = 100
_PAUSE_SECONDS = 0.003
"""Lets a claim finish, so that it does not slow the other picker's request."""


def without_plugin(config: Mapping[str, Any]) -> dict[str, Any]:
    others = [plugin for plugin in config["plugins"] if plugin["type"] != "kvindex-scorer"]
    return {"apiVersion": config["apiVersion"], "kind": config["kind"], "plugins": others}


def time_pick(picker: RunningPicker, ids: Sequence[int]) -> float:
    """In milliseconds."""
    body = json.dumps({"model": MODEL, "prompt": ids}, separators=(",", ":")).encode()
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    with picker.gateway.route(body):
        return 1000 * (time.perf_counter() - started)


def compare(fleet: Fleet, title: str, prompts: Sequence[Sequence[int]]) -> None:
    config = shipped_config("one-pool", url=fleet.service.url)
    with (
        fleet.picker(without_plugin(config)) as bare,
        fleet.picker(config) as plugged,
    ):
        pairs = [(time_pick(bare, ids), time_pick(plugged, ids)) for ids in prompts][_WARM_UP:]
        scored = plugged.metric("kvindex_plugin_scores_total", outcome="ok")
        claimed = plugged.metric("kvindex_plugin_claims_total", outcome="ok")
        waited = 1000 * plugged.metric("kvindex_plugin_score_seconds_sum") / len(prompts)
    if scored != len(prompts):
        raise RuntimeError(f"kvindex scored only {scored:.0f} of {len(prompts)} requests")
    print(f"\n{title} ({scored:.0f} scores, {claimed:.0f} claims)")
    print(f"{'ms':8}{'without':>9}{'with':>9}{'added':>9}")
    for name, statistic in (("median", median), ("p99", lambda times: quantiles(times, n=100)[-1])):
        before, after = map(statistic, zip(*pairs, strict=True))
        print(f"{name:8}{before:9.2f}{after:9.2f}{after - before:9.2f}")
    print(f"By the plugin's own histogram, a score took {waited:.2f} ms on average.")


def main() -> None:
    rng, count = random.Random(0), _WARM_UP + _REQUESTS
    held = rng.choices(range(49_152), k=_PROMPT_TOKENS)
    with Fleet(["decode"] * _PODS) as fleet:
        for pod in fleet.pods.values():
            pod.serve(held)
        compare(fleet, "The whole prompt is cached", [held] * count)
        turns = [held[:-_NEW_TOKENS] + rng.choices(range(49_152), k=_NEW_TOKENS) for _ in range(count)]
        compare(fleet, f"The last {_NEW_TOKENS} tokens are new, and are claimed", turns)


if __name__ == "__main__":
    main()
