"""Simulated engines that publish over real sockets, beside an undisturbed index that hears all of it."""

import random
import threading
import time
from contextlib import contextmanager

import msgspec

from kvindex import Index
from kvindex.app.tools.engine import SimulatedEngine
from kvindex.app.tools.publisher import Publisher
from tests.support.ports import free_endpoint
from tests.support.service import wait_for


class Traffic:
    def __init__(self, num_pods=3, num_blocks=400):
        self.rng = random.Random(0)
        self.reference = Index()
        self.num_blocks = num_blocks
        self.engines = {f"pod-{i}": SimulatedEngine(num_blocks, 4, seed=bytes([i])) for i in range(num_pods)}
        self.publishers = {pod: Publisher(f"kv@{pod}@m", bind=free_endpoint()) for pod in self.engines}
        self.prompts = [[]]

    @property
    def flags(self):
        return [f"--connect={publisher.endpoint}" for publisher in self.publishers.values()]

    def wait_for_subscriber(self):
        for publisher in self.publishers.values():
            publisher.wait_for_subscriber()

    def serve(self, count):
        rng = self.rng
        for _ in range(count):
            pod = rng.choice(list(self.engines))
            prompt = rng.choice(self.prompts[-30:])[: rng.randrange(200)] + rng.choices(range(50), k=40)
            self.prompts.append(prompt)
            engine = self.engines[pod]
            self.publish(pod, engine.reset() if rng.random() < 0.003 else engine.serve(prompt).events)

    def publish(self, pod, events):
        publisher, payload = self.publishers[pod], msgspec.msgpack.encode([time.time(), events, 0])
        self.reference.apply(publisher.topic, publisher.publish_payload(payload), payload)

    @contextmanager
    def running(self):
        """Traffic from before the block until a little after it."""
        stop = threading.Event()

        def serve_on():
            while not stop.wait(0.003):
                self.serve(1)

        thread = threading.Thread(target=serve_on)
        thread.start()
        try:
            self._wait_for_requests(50)
            yield
            self._wait_for_requests(50)
        finally:
            stop.set()
            thread.join()

    def _wait_for_requests(self, count):
        total = len(self.prompts) + count
        wait_for(lambda: len(self.prompts) >= total, "more traffic")

    def assert_matched_by(self, service):
        """Once the service has caught up, its states and its whole replies are the reference's."""

        def gist(pod):
            return pod["pod"], pod["state"], pod["last_seq"], pod["blocks"], pod["gaps"], list(pod["doubts"])

        def shown():
            return [gist(pod) for pod in service.http.get("/v1/pods").json().get("pods", [])]

        expected = [gist(msgspec.to_builtins(pod)) for pod in self.reference.pods()]
        try:
            wait_for(lambda: shown() == expected, "the service to catch up", 40, 0.02)
        except TimeoutError:
            assert shown() == expected
        rankings = [self.reference.score(prompt, model="m") for prompt in self.prompts[-300:]]
        assert sum(bool(ranking.pods) for ranking in rankings) > 10
        for prompt, ranking in zip(self.prompts[-300:], rankings, strict=True):
            assert _reply_without_warnings(service, prompt) == msgspec.to_builtins(ranking)

    def close(self):
        for publisher in self.publishers.values():
            publisher.close()


def _reply_without_warnings(service, prompt):
    """A writer that was kept from running warns for a moment that it is behind."""

    def ask():
        reply = service.score(model="m", token_ids=prompt)
        return not reply["warnings"] and reply

    return wait_for(ask, "a reply without warnings", 20)
