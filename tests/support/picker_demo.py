"""`make run-plugin`: the real picker routes conversations over simulated engines, and outlives kvindex."""

import random

from tests.support.picker import shipped_config
from tests.support.picker_fleet import MODEL, Fleet
from tests.support.prose import chat, prose

_TURNS = 3


def main() -> None:
    rng = random.Random(0)
    conversations = {
        name: [{"role": "system", "content": prose(rng, 200)}, *chat(rng, 2 * _TURNS - 1, 1500)]
        for name in "ABC"
    }
    with (
        Fleet(["decode"] * 4) as fleet,
        fleet.picker(shipped_config("one-pool", url=fleet.service.url, timeout="30s")) as picker,
    ):
        for number in range(1, _TURNS + 1):
            for name, messages in conversations.items():
                turn = fleet.complete(picker, {"model": MODEL, "messages": messages[: 2 * number]})
                cached = f"{turn.cached_tokens} of {turn.prompt_tokens} tokens cached"
                print(f"conversation {name}, turn {number}: {turn.pod}, {cached}")
        fleet.service.process.kill()
        fleet.service.process.wait()
        with picker.gateway.route({"model": MODEL, "messages": conversations["A"]}) as exchange:
            unreachable = picker.metric("kvindex_plugin_scores_total", outcome="unreachable")
            print(f"with kvindex killed: {exchange.pod}, and {unreachable:.0f} score counted as unreachable")


if __name__ == "__main__":
    main()
