"""The index inside your own program: you hand it each ZMQ message, and ask it for rankings."""

import msgspec

import kvindex

prompt = list(range(40))
index = kvindex.Index()

for pod, num_blocks in (("pod-a", 2), ("pod-b", 1)):
    # What vLLM publishes after it has cached the prompt's first blocks.
    event = ["BlockStored", [101, 102][:num_blocks], None, prompt[: 16 * num_blocks], 16]
    index.apply(f"kv@{pod}@my-model", 0, msgspec.msgpack.encode([0.0, [event]]))

ranking = index.score(prompt, model="my-model")
for row in ranking.pods:
    print(f"{row.pod} holds {row.cached_tokens} of {ranking.prompt_tokens} tokens")
