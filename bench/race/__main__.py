"""Races kvindex against Dynamo's indexer. Exits with status 1 if an answer is wrong or a target is missed."""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench import workloads
from bench.meter import spread
from bench.race import exactness, floor, paced, replicas
from bench.race.contenders import Dynamo, Kvindex
from bench.race.plot import Bar, plot
from bench.race.rounds import INGEST, MEMORY, PACKED_SCORE, Figures, race
from tests.support.dynamo import install_dynamo
from tests.support.private_network import is_private, run_in_private_network

TARGETS = {
    INGEST: 2,
    MEMORY: 1.3,
    "score 8k, µs": 1.5,
    "score 128k, µs": 2,
    PACKED_SCORE: 10,
}
"""On the main workload. Every other figure's is 1."""
MAX_STALL_MILLISECONDS = 10

_MAIN_ROUNDS, _OTHER_ROUNDS = 5, 3


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)  # The private network holds standard output back to the end.


def _rows(workload: str, figures: Figures) -> list[Bar]:
    bars = []
    for figure, values in figures.items():
        ours, theirs = values[Kvindex.name], values[Dynamo.name]
        ratio, target = median(theirs) / median(ours), TARGETS.get(figure, 1) if workload == "main" else 1
        verdict = f"{target:g}" if ratio >= target else f"{target:g}, **missed**"
        _say(f"| {workload} | {figure} | {spread(ours)} | {spread(theirs)} | {ratio:.2f} | {verdict} |")
        bars.append(Bar(f"{workload}: {figure.removesuffix(', µs')}", ratio, target))
    return bars


def _other_races() -> tuple[list[Bar], float]:
    """And the slowest score while the tables grow."""
    small = race(workloads.decoding(), _OTHER_ROUNDS)
    del small[MEMORY]  # Too few entries to say what one takes.
    bars = _rows("one-block events", small) + _rows(
        "steady eviction", race(workloads.evicting(), _OTHER_ROUNDS)
    )
    wide = workloads.shared_prompts(16, system_prompts=4, long_prompt=False, num_pods=256)
    bars += _rows("256 pods", race(wide, _OTHER_ROUNDS))
    bars += _rows("during ingest", paced.latency_during_ingest(_OTHER_ROUNDS))
    large = workloads.shared_prompts(16, 32, long_prompt=False, entries=10 * workloads.ENTRIES)
    stall = paced.slowest_score_while_growing(large)  # First: a virtual machine pauses after large exits.
    return bars + _rows("10 M entries", race(large, _OTHER_ROUNDS)), stall


def _exactness() -> bool:
    _say("\n| capture | queries | kvindex exact | Dynamo exact |\n|---|---|---|---|")
    wrong = 0
    for path in sorted(exactness.CAPTURES.glob("*.jsonl.gz")):
        ours, queries = exactness.our_exact(path)
        _say(f"| `{path.name.partition('.')[0]}` | {queries} | {ours} | {exactness.dynamos_exact(path)} |")
        wrong += queries - ours
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--main-only", action="store_true", help="only the main workload")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    flags = parser.parse_args()
    if not is_private():
        install_dynamo()
        try:
            run_in_private_network("bench.race", *sys.argv[1:])
        except subprocess.CalledProcessError as error:
            return error.returncode
        return 0
    _say("| workload | figure | kvindex | Dynamo | Dynamo ÷ kvindex | target |\n|---|---|---|---|---|---|")
    load = workloads.shared_prompts(16, system_prompts=32, long_prompt=True)
    bars, holds = _rows("main", race(load, _MAIN_ROUNDS)), True
    if not flags.main_only:
        more, stall = _other_races()
        bars += more
        _say(
            f"\nslowest score while growing to 10 M entries: {stall:.1f} ms, against {MAX_STALL_MILLISECONDS}"
        )
        for name, cost in floor.floors(load.probes).items():
            _say(f"reading and hashing {name} packed ids alone: {cost:.0f} µs")
        for count, rates in replicas.throughputs(load, _OTHER_ROUNDS).items():
            _say(f"8k-token scores a second, from {count} of 2 replicas: {spread(rates)}")
        holds = _exactness() and stall <= MAX_STALL_MILLISECONDS
    if flags.plot:
        flags.plot.write_text(plot(bars))
    return 0 if holds and all(bar.ratio >= bar.target for bar in bars) else 1


if __name__ == "__main__":
    sys.exit(main())
