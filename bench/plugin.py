"""What the llm-d plugin adds to a request of 8k token ids, with a real kvindex and 8 pods that hold it.

It is measured twice, one request at a time. First the plugin's hooks are called in a loop, which keeps
kvindex as warm as a busy one. Then two real pickers, alike but for the plugin, take turns at runs of
requests over ext-proc. There kvindex idles for milliseconds while llm-d parses each body, and answers slower.
"""

import json
import random
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from statistics import median, quantiles
from tempfile import NamedTemporaryFile
from typing import Any

from tests.support.picker import RunningPicker, picker_binary, shipped_config
from tests.support.picker_fleet import MODEL, Fleet

_PROMPT_TOKENS = 8192
_NEW_TOKENS = 256
_PODS = 8
_RUNS = 20
_RUN_LENGTH = 100


def time_hooks(fleet: Fleet, body: bytes) -> list[float]:
    """The median and p99, in milliseconds. `make bench-plugin` builds the program."""
    with NamedTemporaryFile(buffering=0) as file:
        file.write(body)
        flags = f"-url={fleet.service.url}", f"-pods={','.join(fleet.pods)}", f"-body={file.name}"
        command = picker_binary().with_name("scorer.test"), "-test.run=^$", "-test.bench=Hooks"
        report = subprocess.check_output([*command, "-test.benchtime=5000x", *flags], text=True)
    return [float(figure) for figure in re.findall(r"(\S+) (?:median|p99)-ms", report)]


def time_pick(picker: RunningPicker, body: bytes) -> float:
    """Milliseconds from opening the stream to reading the pick."""
    started = time.perf_counter()
    with picker.gateway.route(body):
        return 1000 * (time.perf_counter() - started)


def time_pickers(fleet: Fleet, body: bytes) -> list[list[float]]:
    """The median and p99 without the plugin, and with it. The first run only warms up."""
    config = shipped_config("one-pool", url=fleet.service.url, timeout="30s")
    with fleet.picker(without_plugin(config)) as bare, fleet.picker(config) as plugged:
        times: dict[RunningPicker, list[float]] = {bare: [], plugged: []}
        for picker in [bare, plugged] * (1 + _RUNS):
            times[picker] += [time_pick(picker, body) for _ in range(_RUN_LENGTH)]
        if plugged.metric("kvindex_plugin_scores_total", outcome="ok") != len(times[plugged]):
            raise RuntimeError("kvindex did not score every request")
    kept = (each[_RUN_LENGTH:] for each in times.values())
    return [[median(each), quantiles(each, n=100)[-1]] for each in kept]


def without_plugin(config: Mapping[str, Any]) -> dict[str, Any]:
    others = [plugin for plugin in config["plugins"] if plugin["type"] != "kvindex-scorer"]
    return {"apiVersion": config["apiVersion"], "kind": config["kind"], "plugins": others}


def report(fleet: Fleet, title: str, ids: Sequence[int]) -> None:
    body = json.dumps({"model": MODEL, "prompt": ids}, separators=(",", ":")).encode()
    rows = {"the plugin's hooks": time_hooks(fleet, body)}
    bare, plugged = time_pickers(fleet, body)
    added = [after - before for before, after in zip(bare, plugged, strict=True)]
    rows |= {"a picker without it": bare, "a picker with it": plugged, "the difference": added}
    print(f"\n{title:44}{'median ms':>10}{'p99 ms':>10}")
    for name, (middle, tail) in rows.items():
        print(f"  {name:42}{middle:10.2f}{tail:10.2f}")


def main() -> None:
    rng = random.Random(0)
    held, new = (rng.choices(range(49_152), k=count) for count in (_PROMPT_TOKENS, _NEW_TOKENS))
    with Fleet(["decode"] * _PODS) as fleet:
        for pod in fleet.pods.values():
            pod.serve(held)
        report(fleet, "All is cached, so nothing is claimed", held)
        report(fleet, f"{_NEW_TOKENS} tokens are new, so each is claimed", held[:-_NEW_TOKENS] + new)


if __name__ == "__main__":
    main()
