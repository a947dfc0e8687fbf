"""Engines on one address all reconnect at once, and in memory the service also restarts from a snapshot."""

import asyncio
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from bench.overload.callers import Caller, Elsewhere
from bench.overload.engines import Engines
from bench.overload.trial import Figure, Store
from kvindex.indexer.ingest.liveness import GRACE_SECONDS, RESTORED_GRACE_SECONDS
from tests.support.ports import free_endpoint
from tests.support.service import RunningService

_MOST_PROBE_SECONDS = 0.05


def run(store: Store, num_engines: int = 4000) -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        endpoint = free_endpoint()
        saving = [] if store.is_shared else [f"--snapshot={folder}/snapshot"]
        flags = f"--store={store.url}", f"--zmq-bind={endpoint}", *saving
        with RunningService(*flags) as service, Engines(endpoint, num_engines) as engines:
            engines.wait_until_applied(service)
            with Elsewhere(_probe, service.url, service.process.pid) as probes:
                before = _processor_seconds(service.process.pid)
                engines.reconnect()
                time.sleep(1)
                cost = _processor_seconds(service.process.pid) - before
                time.sleep(GRACE_SECONDS)
                waits = probes.finish()
            yield Figure("our loop's CPU, probes included", f"{1e6 * cost / num_engines:,.0f} µs an engine")
            yield Figure(
                "the longest wait of a probe",
                f"{1000 * max(waits):.0f} ms of our loop's CPU, of {len(waits):,} probes",
                max(waits) <= _MOST_PROBE_SECONDS,
                is_timed=True,
            )
            yield _pods_down("after the reconnection", service, num_engines)
            if saving:
                service.process.terminate()
                service.process.wait()
                with RunningService(*flags) as restarted:
                    engines.wait_for_subscriptions()
                    time.sleep(RESTORED_GRACE_SECONDS + 1)
                    yield _pods_down("after a restart from a snapshot", restarted, num_engines)


def _pods_down(when: str, service: RunningService, num_engines: int) -> Figure:
    states = [row["state"] for row in service.pods()]
    down, ever = states.count("down"), service.log.count(" is down")
    value = f"{down:,} of {len(states):,}, and {ever:,} at any time"
    return Figure(f"pods down {when}", value, (down, ever, len(states)) == (0, 0, num_engines))


def _processor_seconds(pid: int) -> float:
    """Return the processor time of a process's first thread, which runs its loop."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def _probe(goes_on: Callable[[], bool], url: str, pid: int) -> list[float]:
    """Ask for /healthz again and again. Returns the processor time that the service used during each."""

    async def probe() -> list[float]:
        caller, waits = await Caller.to(url), []
        await caller.ask("GET /healthz")
        while goes_on():
            before = _processor_seconds(pid)
            await caller.ask("GET /healthz")
            waits.append(_processor_seconds(pid) - before)
            await asyncio.sleep(0.005)
        caller.close()
        return waits

    return uvloop.run(probe())
