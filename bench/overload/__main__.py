"""Runs the trials on loopback, on both stores, and prints their figures. It fails if one does not hold."""

import argparse
import sys
from collections.abc import Callable, Iterable

from bench.overload import clearing, frozen, memory, prefill, reconnecting, rolling
from bench.overload.trial import Figure, Store
from tests.support.redis_servers import Server

TRIALS: dict[str, Callable[[Store], Iterable[Figure]]] = {
    "ordinary": clearing.run_ordinary,
    "clearing": clearing.run,
    "crowd": clearing.run_with_crowd,
    "prefill": prefill.run,
    "reconnect": reconnecting.run,
    "memory": memory.run,
    "frozen": frozen.run,
    "rolling": rolling.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", action="append", choices=list(TRIALS))
    parser.add_argument("--store", action="append", choices=["memory", "valkey"])
    flags, failures = parser.parse_args(), 0
    for name in flags.trial or TRIALS:
        for store in flags.store or ("memory", "valkey"):
            with Server() as server:
                for what, value, holds, _ in TRIALS[name](
                    Store(store, "memory" if store == "memory" else server.url)
                ):
                    verdict = "" if holds is None else "holds" if holds else "FAILS"
                    print(f"{name:10} {store:7} {verdict:6} {what}: {value}", flush=True)
                    failures += holds is False
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
