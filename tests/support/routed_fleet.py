"""Four pods that announce what a test says, for claims and picks over HTTP."""

import secrets
from itertools import count

from tests.support.service import ThreadService
from tests.support.wire import stored

PODS = ["10.0.0.1:8000", "10.0.0.2:8000", "10.0.0.3:8000", "10.0.0.4:8000"]
A, B, *_ = PODS
_ids = count(1000)


def new_prompt(length):
    return [next(_ids) for _ in range(length)]


class Fleet:
    """`first` hears the engines. `second` is another replica on a shared store, and else the same one."""

    def __init__(self, own, store=None, *flags):
        flags = ["--claim-seconds=600", *flags]
        self.prefix = f"t{secrets.token_hex(4)}"
        self.claims_key = f"{self.prefix}:{{table}}:claims:2"
        if store:
            flags += [f"--store={store.url}", f"--store-prefix={self.prefix}"]
        self.flags = flags
        self.first = own(ThreadService(*flags))
        self.second = own(ThreadService(*flags, "--role=score")) if store else self.first
        self.engines = {pod: self.first.publisher(f"kv@{pod}@m") for pod in PODS}
        for pod in PODS:
            self.hold(pod, new_prompt(16))

    def hold(self, pod, prompt, size=16):
        hashes = [next(_ids) for _ in range(len(prompt) // size)]
        self.send(pod, stored(hashes, prompt[: size * len(hashes)], size=size))

    def send(self, pod, event):
        self.second.wait_for_pod(pod, last_seq=self.engines[pod].publish([event]))

    def claim(self, pod, prompt, **fields):
        return self.first.http.post("/v1/claims", json={"pod": pod, "token_ids": prompt, **fields})

    def route(self, prompt, replica=None, **fields):
        reply = (replica or self.second).http.post("/v1/route", json={"token_ids": prompt, **fields})
        return reply.raise_for_status().json()

    def release(self, reply, replica=None):
        return (replica or self.second).http.delete(f"/v1/claims/{reply['claim_id']}").raise_for_status()

    def stored_claims(self, client):
        return [field for field in client.hkeys(self.claims_key) if len(field) == 22]

    def credit(self, prompt, **fields):
        rows = self.second.score(token_ids=prompt, **fields)["pods"]
        return {row["pod"]: (row["cached_tokens"], row.get("claimed_tokens", 0)) for row in rows}
