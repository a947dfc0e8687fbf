"""An engine's side of a request: announcing the blocks of the prompts that it has served."""

from xxhash import xxh64_intdigest

from tests.support.wire import as_sglang, stored


class Announcer:
    """One pod, which publishes each block that it does not hold yet, in the form of vLLM or of SGLang."""

    def __init__(self, service, pod, model, engine="vllm", block_size=16):
        self.pod, self.size = pod, block_size
        self._service, self._engine = service, engine
        self._publisher = service.publisher(f"kv@{pod}@{model}")
        self._held = set()

    def _hashes(self, ids, adapter):
        hashes = [xxh64_intdigest((adapter or "").encode())]
        for start in range(0, len(ids) - self.size + 1, self.size):
            hashes.append(xxh64_intdigest(repr(ids[start : start + self.size]).encode(), hashes[-1]))
        return hashes[1:]

    def cached(self, ids, adapter=None):
        """What the engine would report for a prompt."""
        return self.size * sum(each in self._held for each in self._hashes(ids[:-1], adapter))

    def serve(self, ids, adapter=None):
        hashes = self._hashes(ids, adapter)
        old, events = sum(each in self._held for each in hashes), []
        if new := hashes[old:]:
            tokens, parent = ids[old * self.size : len(hashes) * self.size], hashes[old - 1] if old else None
            event = stored(new, tokens, parent, self.size, lora_name=adapter)
            keys = [[adapter] if adapter else None] * len(new)
            events = [event | {"extra_keys": keys} if self._engine == "vllm" else as_sglang(event)]
        self._held.update(hashes)
        self._service.wait_for_pod(self.pod, last_seq=self._publisher.publish(events))

    def restart(self, engine=None):
        self._engine, self._publisher.next_seq = engine or self._engine, 0
        self._held.clear()
        self.serve(list(range(self.size)))
