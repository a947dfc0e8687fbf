"""The modelled p90 time to first token of `/v1/route` and its peers. It fails on a missed target."""

import argparse
import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from kvindex.app.cli.main import run
from kvindex.app.tools.simulator.chats import WORKLOADS
from kvindex.app.tools.simulator.peers import PEERS

MOST_OVER_PEER = 0.05
MOST_OVER_ROUTE = 0.15
POLICIES = ("route-held", "route", *PEERS, "round-robin")
TRACES = {"synthetic": [], "conversation": [], "agent": ["--speed-up=0.95"]}


def simulate(arguments: Sequence[str]) -> dict[str, float]:
    with redirect_stdout(io.StringIO()) as output:
        status = run(["simulate", *arguments, f"--policy={','.join(POLICIES)}", "--json"])
    if status:
        sys.exit(status)
    return {each["policy"]: each["ttft_seconds"]["p90"] for each in json.loads(output.getvalue())["policies"]}


def over_best_peer(p90s: Mapping[str, float]) -> float:
    return p90s["route-held"] / min(p90s[peer] for peer in PEERS) - 1


def misses(name: str, p90s: Mapping[str, float]) -> Iterator[str]:
    if (over := over_best_peer(p90s)) > MOST_OVER_PEER:
        yield f"{name}: route-held is {over:.1%} over the best peer, and may be {MOST_OVER_PEER:.0%}"
    if name == "agent" and (over := p90s["route-held"] / p90s["route"] - 1) > MOST_OVER_ROUTE:
        yield f"{name}: route-held is {over:.1%} over route, and may be {MOST_OVER_ROUTE:.0%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    files = ", ".join(f"{name}_trace.jsonl" for name in TRACES)
    parser.add_argument("traces", nargs="?", type=Path, help=f"a folder with {files}, plain or gzip")
    parser.add_argument("--seed", type=int, default=0, help="of the built-in workloads")
    flags = parser.parse_args()
    cases = {name: [f"--workload={name}", f"--seed={flags.seed}", "--block-size=64"] for name in WORKLOADS}
    for name, own in TRACES.items() if flags.traces else ():
        path = min(flags.traces.glob(f"{name}_trace.jsonl*"), default=None)
        if path is None:
            parser.error(f"{flags.traces} has no {name}_trace.jsonl")
        cases[name] = [str(path), "--block-size=128", *own]
    print(f"| p90, s | {' | '.join(f'`{name}`' for name in POLICIES)} | `route-held` over the best peer |")
    print("|---|" + "--:|" * (len(POLICIES) + 1))
    missed: list[str] = []
    for name, arguments in cases.items():
        p90s = simulate(arguments)
        cells = [f"{p90:,.{3 if p90 < 1 else 2 if p90 < 100 else 0}f}" for p90 in p90s.values()]
        print(f"| {name} | {' | '.join(cells)} | {over_best_peer(p90s):+.1%} |", flush=True)
        missed += misses(name, p90s)
    if not flags.traces:
        print("\nThe traces were not run, since no folder was given.")
    for miss in missed:
        print(f"MISSED {miss}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
