"""A fleet whose events come over ZMQ, and whose scores are asked for over HTTP."""

import secrets

from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT


class ServedFleet:
    """One service, or an ingest replica and a scorer. Only the scorer has the model's files."""

    def __init__(self, own, store, flags=(), scorer_flags=()):
        if store:
            shared = f"--store={store}", f"--store-prefix={secrets.token_hex(4)}", *flags
            self.ingest = own(ThreadService(*shared, "--role=ingest"))
            self.scorer = own(ThreadService(*shared, *scorer_flags, "--role=score"))
        else:
            self.ingest = self.scorer = own(ThreadService(*flags, *scorer_flags))
        self._publishers = {}

    def send(self, *events, pod="a"):
        if pod not in self._publishers:
            self._publishers[pod] = self.ingest.publisher(f"kv@{pod}@m")
        self.scorer.wait_for_pod(pod, last_seq=self._publishers[pod].publish(events))

    def restart(self, pod="a"):
        self._publishers[pod].next_seq = 0

    def row(self, ids=PROMPT, pod="a", **fields):
        (row,) = self.scorer.score(**{"model": "m"} | fields, token_ids=ids, pods=[pod])["pods"]
        return row["cached_tokens"], row["exact"]

    def comes_to(self, *expected, **asked):
        return wait_for(lambda: self.row(**asked) == expected, str(expected), 20)

    def report(self, predicted, cached, pod="a", prompt_tokens=17):
        body = {"predicted_cached_tokens": predicted, "prompt_tokens": prompt_tokens, "cached_tokens": cached}
        self.scorer.http.post("/v1/feedback", json=body | {"pod": pod}).raise_for_status()

    def tell_the_truth(self, cached, pod="a"):
        """Report on each answer as a router would, until it is right and exact."""

        def is_learned():
            answer = self.row(pod=pod)
            self.report(answer[0], cached, pod)
            return answer == (cached, True)

        wait_for(is_learned, "the engine's answer", 20)
