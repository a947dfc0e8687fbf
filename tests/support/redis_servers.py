"""Real Valkey and Redis servers on free loopback ports: alone, as a Cluster, or under Sentinels."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.closing import Closing
from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.service import wait_for

HASH_SLOTS = 16_384


class Server(Closing):
    """`lines` are added to its config file."""

    def __init__(self, *lines: str, name: str = "valkey-server", is_sentinel: bool = False) -> None:
        self._exits = ExitStack()
        self.folder = Path(self._exits.enter_context(TemporaryDirectory(prefix="kvindex-")))
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 1))
        own = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}", "logfile log"]
        if not is_sentinel:
            own += ['save ""', "repl-diskless-sync-delay 0"]
        (self.folder / "config").write_text("\n".join([*own, *lines, ""]))
        self._command = [program(name), str(self.folder / "config"), *["--sentinel"] * is_sentinel]
        self._exits.callback(self.kill)
        self.start()

    def start(self) -> None:
        """Again after `kill`: on the same port, and empty unless it saved."""
        self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)
        wait_for(self._answers, "the server to start", pause=0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.client.close()

    def ask(self, *command: str | bytes | int) -> Any:
        return self.client.execute_command(*command)  # type: ignore[no-untyped-call]

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended:\n{(self.folder / 'log').read_text()}")
        try:
            return bool(self.ask("PING"))
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


class Cluster(Closing):
    """`lines` has more lines of config for each node."""

    def __init__(self, size: int = 3, lines: Sequence[Sequence[str]] = ()) -> None:
        self._exits = ExitStack()
        buses = [free_port() for _ in range(size)]
        self.nodes = [
            self._exits.enter_context(Server("cluster-enabled yes", f"cluster-port {bus}", *own))
            for bus, own in zip(buses, lines or [()] * size, strict=True)
        ]
        self.url = self.nodes[0].url
        for i, node in enumerate(self.nodes):
            node.ask("CLUSTER", "ADDSLOTSRANGE", HASH_SLOTS * i // size, HASH_SLOTS * (i + 1) // size - 1)
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
        for node in self.nodes[1:]:
            node.ask("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        wait_for(
            lambda: all(b"cluster_state:ok" in n.ask("CLUSTER", "INFO") for n in self.nodes), "the Cluster"
        )

    def move(self, key: bytes, source: Server, target: Server) -> None:
        """Reshard the key's hash slot, step by step as `valkey-cli --cluster reshard` does."""
        slot, source_id, target_id = (
            source.ask("CLUSTER", "KEYSLOT", key),
            source.ask("CLUSTER", "MYID"),
            target.ask("CLUSTER", "MYID"),
        )
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.ask("CLUSTER", "GETKEYSINSLOT", slot, 10):
            source.ask("MIGRATE", "127.0.0.1", target.port, "", 0, 10_000, "KEYS", *keys)
        time.sleep(0.05)  # Clients are then sent on with ASK.
        for node in (target, *self.nodes):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", target_id)


class Sentinels(Closing):
    """A master, its replica and three Sentinels."""

    def __init__(self) -> None:
        self._exits = ExitStack()
        self.master = self._exits.enter_context(Server())
        self.replica = self._exits.enter_context(Server(f"replicaof 127.0.0.1 {self.master.port}"))
        wait_for(lambda: self.replica.ask("ROLE")[3] == b"connected", "the replica", pause=0.02)
        lines = [
            f"sentinel monitor kv 127.0.0.1 {self.master.port} 2",
            "sentinel down-after-milliseconds kv 1000",
            "sentinel failover-timeout kv 3000",
        ]
        self.sentinels = [self._exits.enter_context(Server(*lines, is_sentinel=True)) for _ in range(3)]
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{s.port}' for s in self.sentinels)}/kv"
        for sentinel in self.sentinels:
            wait_for(partial(_knows_all, sentinel), "the Sentinels to meet", pause=0.05)


def _knows_all(sentinel: Server) -> bool:
    return len(sentinel.ask("SENTINEL", "SENTINELS", "kv")) == 2 and bool(
        sentinel.ask("SENTINEL", "REPLICAS", "kv")
    )
