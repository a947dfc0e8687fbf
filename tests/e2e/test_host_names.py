"""Engines with IPv6 addresses, and names that are slow to look up. The scene has a network of its own."""

import json
import socket
import sys
from contextlib import ExitStack, closing, suppress

import pytest
import zmq

from tests.support.engine import Publisher, ReplayingPublisher
from tests.support.ports import free_port, free_ports
from tests.support.private_network import run_in_private_network
from tests.support.recorded_engine import EngineServer
from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT, blocks

V4, V6 = "127.0.0.1", "[::1]"
HOSTS = "127.0.0.1 localhost four both\n::1 six both\n"
RESOLVER = "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"
"""It never answers, and is waited for longer than any engine is."""
CASES = {
    "only IPv4": ("four", V4, V4),
    "only IPv6": ("six", V6, V6),
    "both, listening on IPv4": ("both", V4, V4),
    "both, listening on IPv6": ("both", V6, V6),
    "both, replaying on IPv4": ("both", V6, V4),
    "both, replaying on IPv6": ("both", V4, V6),
}
"""An engine's name, where it has its HTTP and event ports, and where its replay port."""


class Engine:
    """An engine whose first block can only be had from its replay socket."""

    def __init__(self, exits, name, host, replay_host):
        self._ports = events, replay = free_ports(2)
        sockets = {"endpoint": f"tcp://*:{events}", "replay_endpoint": f"tcp://*:{replay}"}
        replies = {"/kv_event_sources": (200, {"0": sockets}), "/v1/models": (200, {"data": [{"id": "m"}]})}
        port = free_port()
        exits.enter_context(
            EngineServer(lambda route, _: replies.get(route, (404, {})), host=host, port=port)
        )
        self.pod, self._exits = f"{name}:{port}", exits
        self.start(host, replay_host)

    def start(self, host, replay_host):
        events, replay = self._ports
        publisher = ReplayingPublisher(
            "", bind=f"tcp://{host}:{events}", replay=f"tcp://{replay_host}:{replay}"
        )
        self.publisher = self._exits.enter_context(closing(publisher))
        publisher.lose([blocks(0, 1)])

    def cached_tokens(self, service, num_blocks):
        """Publish the blocks after the first, and return what the service then makes of them all."""

        def score():
            return service.score(token_ids=PROMPT, model="m", pods=[self.pod])["pods"][0]["cached_tokens"]

        with suppress(TimeoutError):
            self.publisher.wait_for_subscriber(20)
            self.publisher.publish([blocks(1, num_blocks)])
            wait_for(lambda: score() == 4 * num_blocks, "the blocks", 20)
        return score()


def play():
    zmq.Context.instance().sockopts[zmq.IPV6] = True
    with ExitStack() as exits:
        engines = {case: Engine(exits, *hosts) for case, hosts in CASES.items()}
        flags = [f"--engine=http://{engine.pod}" for engine in engines.values()]
        exits.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((V4, 53))
        flags += ["--connect=tcp://slow:5557,replay=tcp://slow:5657", "--connect=tcp://not..a.name:5557"]
        service = exits.enter_context(ThreadService(*flags, f"--zmq-bind=tcp://[::]:{(port := free_port())}"))
        results = {case: engine.cached_tokens(service, 2) for case, engine in engines.items()}
        for pod, host in {"IPv4": V4, "IPv6": V6}.items():
            caller = exits.enter_context(closing(Publisher(f"kv@{pod}@m", connect=f"tcp://{host}:{port}")))
            caller.wait_for_subscriber(20)
            service.wait_for_pod(pod, last_seq=caller.publish([blocks(0, 1)]))
            results[pod] = service.score(token_ids=PROMPT, model="m", pods=[pod])["pods"][0]["cached_tokens"]
        moving = engines["both, listening on IPv4"]
        moving.publisher.close()
        moving.start(V6, V6)
        return results | {"moved": moving.cached_tokens(service, 3)}


@pytest.fixture(scope="module")
def cached_tokens(tmp_path_factory):
    etc = tmp_path_factory.mktemp("etc")
    (etc / "hosts").write_text(HOSTS)
    (etc / "resolv.conf").write_text(RESOLVER)
    return json.loads(run_in_private_network(__name__, etc=etc))


@pytest.mark.parametrize("case", CASES)
def test_an_engine_is_asked_heard_and_replayed_at_whichever_address_it_listens(cached_tokens, case):
    assert cached_tokens[case] == 8


def test_an_engine_may_come_back_at_its_other_address(cached_tokens):
    assert cached_tokens["moved"] == 12


@pytest.mark.parametrize("kind", ["IPv4", "IPv6"])
def test_the_ipv6_wildcard_takes_both_kinds_of_connection(cached_tokens, kind):
    assert cached_tokens[kind] == 4


if __name__ == "__main__":
    json.dump(play(), sys.stdout)
