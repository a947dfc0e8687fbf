"""Races kvindex against Dynamo's indexer. Exits with status 1 if an answer is wrong or a target is missed."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench import workloads
from bench.meter import spread
from bench.race import exactness, paced, picks, replicas, steps
from bench.race.contenders import Dynamo, Kvindex
from bench.race.plot import Bar, plot
from bench.race.rounds import FLOOR, INGEST, MEMORY, PACKED_SCORE, Figures, memory, race
from bench.workloads import Workload
from tests.support.dynamo import install_dynamo
from tests.support.private_network import is_private, run_in_private_network
from tests.support.recorded import CAPTURES

TARGETS = {
    ("real events", steps.PREFILL): 3,
    ("real events", steps.DECODE): 2,
    ("1 M entries", MEMORY): 1.3,
    ("main", INGEST): 2,
    **{(f"picks among {count:,} pods", picks.PICK): 2 for count in picks.FLEETS},
    ("main", "score 1k, µs"): 2,
    ("main", "score 8k, µs"): 3,
    ("main", "score 128k, µs"): 5,
    ("main", PACKED_SCORE): 10,
}
"""By workload and figure. Every other's is 1."""
MAX_STALL_MILLISECONDS = 10

_MAIN_ROUNDS, _OTHER_ROUNDS = 5, 3

_main = partial(workloads.shared_prompts, 16, system_prompts=32, long_prompt=True)
_wide = partial(workloads.shared_prompts, 16, system_prompts=4, long_prompt=False, num_pods=256)
_large = partial(workloads.shared_prompts, 16, 32, long_prompt=False, entries=10 * workloads.ENTRIES)


def _on(
    measure: Callable[[Workload, int], Figures], make: Callable[[], Workload]
) -> Callable[[int], Figures]:
    return lambda rounds: measure(make(), rounds)


RACES: dict[str, tuple[str, Callable[[int], Figures], int]] = {
    "steps": ("real events", steps.race_steps, _MAIN_ROUNDS),
    **{
        f"picks-{count}": (f"picks among {count:,} pods", partial(picks.race_picks, count), _OTHER_ROUNDS)
        for count in picks.FLEETS
    },
    "memory": ("1 M entries", _on(memory, _main), _OTHER_ROUNDS),
    "main": ("main", _on(race, _main), _MAIN_ROUNDS),
    "one-block": ("one-block events", _on(race, workloads.decoding), _OTHER_ROUNDS),
    "eviction": ("steady eviction", _on(race, workloads.evicting), _OTHER_ROUNDS),
    "eviction-memory": ("steady eviction", _on(memory, workloads.evicting), 1),
    "wide": ("256 pods", _on(race, _wide), _OTHER_ROUNDS),
    "wide-memory": ("256 pods", _on(memory, _wide), 1),
    "latency": ("during ingest", paced.latency_during_ingest, _OTHER_ROUNDS),
    "large": ("10 M entries", _on(race, _large), _OTHER_ROUNDS),
    "large-memory": ("10 M entries", _on(memory, _large), 1),
}
"""By the name that `--only` takes: the workload, what measures it in so many rounds, and how many."""


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)  # The private network holds standard output back to the end.


def _rows(workload: str, figures: Figures) -> list[Bar]:
    bars = []
    for figure, values in figures.items():
        ours, theirs = values[Kvindex.name], values[Dynamo.name]
        ratio, target = median(theirs) / median(ours), TARGETS.get((workload, figure), 1)
        verdict = f"{target:g}" if ratio >= target else f"{target:g}, **missed**"
        least = spread(values[FLOOR]) if FLOOR in values else ""
        _say(
            "| "
            + " | ".join([workload, figure, least, spread(ours), spread(theirs), f"{ratio:.2f}", verdict])
            + " |"
        )
        bars.append(Bar(f"{workload}: {figure.removesuffix(', µs')}", ratio, target))
    return bars


def _stall() -> bool:
    stall = paced.slowest_score_while_growing(_large())
    _say(f"slowest score while growing to 10 M entries: {stall:.1f} ms, against {MAX_STALL_MILLISECONDS}\n")
    return stall <= MAX_STALL_MILLISECONDS


def _replicas() -> None:
    load = _main()
    _say("")
    for count, rates in replicas.throughputs(load, _OTHER_ROUNDS).items():
        _say(f"8k-token scores a second, from {count} of 2 replicas: {spread(rates)}")


def _exactness() -> bool:
    _say("\n| capture | queries | kvindex exact | Dynamo exact |\n|---|---|---|---|")
    wrong = 0
    for path in sorted(CAPTURES.glob("*.jsonl.gz")):
        ours, queries = exactness.our_exact(path)
        _say(f"| `{path.name.partition('.')[0]}` | {queries} | {ours} | {exactness.dynamos_exact(path)} |")
        wrong += queries - ours
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RACES, help="run these races, and nothing else")
    parser.add_argument("--rounds", type=int, help="in place of each race's own number")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    flags = parser.parse_args()
    if not is_private():
        install_dynamo()
        try:
            run_in_private_network("bench.race", *sys.argv[1:])
        except subprocess.CalledProcessError as error:
            return error.returncode
        return 0
    holds = bool(flags.only) or _stall()  # First: a virtual machine pauses after large exits.
    _say("| workload | figure | floor | kvindex | Dynamo | Dynamo ÷ kvindex | target |\n" + "|---" * 7 + "|")
    bars = []
    for workload, measure, rounds in (RACES[name] for name in flags.only or RACES):
        bars += _rows(workload, measure(flags.rounds or rounds))
    if not flags.only:
        _replicas()
        holds &= _exactness()
    if flags.plot:
        flags.plot.write_text(plot(bars))
    return 0 if holds and all(bar.ratio >= bar.target for bar in bars) else 1


if __name__ == "__main__":
    sys.exit(main())
