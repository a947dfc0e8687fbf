"""A pick with no rows, against the same pick from a whole ranking."""

import random
from array import array

import msgspec
import pytest

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Contact
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.picker import Load, RouteSettings
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.scorer import BriefRanking, Scorer
from kvindex.indexer.scoring.types import Query, Target
from kvindex.indexer.settings import IndexSettings
from tests.support.wire import CLEARED, removed, stored

PODS = [f"10.0.0.{number}:80" for number in range(12)]


@pytest.mark.parametrize("is_mixed", [False, True], ids=["alike", "with hybrid and offloading pods"])
@pytest.mark.parametrize("seed", range(8))
def test_a_pick_is_the_same_with_and_without_rows(seed, is_mixed):
    rng, index = random.Random(seed), LocalIndex(IndexSettings(tier_weights={"gpu": (1, 0.5)[seed % 2]}))
    scorer, size, num_brief = Scorer(index.settings), rng.choice([4, 16, 32]), 0
    routers = [Router(ClaimBook(2**20), RouteSettings()) for _ in range(2)]

    def new_prompt():
        turns = rng.choices(range(3), (6, 1, 1), k=rng.choice([1, 2, 4, 8]))
        return [token for token in turns for _ in range(256 // len(turns))]

    def send(pod, rank, *events):
        seq = stream.last_seq + rng.choices((1, 2), (30, 1))[0] if (stream := index.find(pod, rank)) else 0
        index.receive(Origin(pod, "m"), seq, msgspec.msgpack.encode([float(seq), events, rank]))

    def store(pod, rank):
        prompt = new_prompt()[: size * rng.randint(1, 256 // size)]
        hashes = [hash(tuple(prompt[:end])) % 2**63 for end in range(size, len(prompt) + 1, size)]
        events = [stored(hashes, prompt, size=size, group_idx=0)]
        if is_mixed and pod in PODS[::3]:
            window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 2 * size}
            events.append(stored(hashes, prompt, size=size, group_idx=1, **window))
        elif is_mixed and pod in PODS[1::3]:
            events += [events[0] | {"medium": "CPU"}, removed(rng.choice(hashes), group_idx=0)]
        send(pod, rank, *events)

    store("steady", 0)
    for now in range(250):
        pod, rank, action = rng.choice(PODS), rng.choices((0, 1), (5, 1))[0], rng.random()
        if action < 0.3:
            store(pod, rank)
        elif action < 0.35:
            send(pod, rank, CLEARED)
        elif action < 0.45 and (stream := index.find(pod, rank)):
            index.set_contact(stream, rng.choice(list(Contact)))
        elif action < 0.47:
            index.forget(pod, rank)
        pods = rng.choice([index.by_model["m"].pod_names, ["steady", "new", "10.0.0.1", *PODS[5:]]])
        prompt, salt = array("I", new_prompt()), rng.choices((None, "s"), (9, 1))[0]
        loads = {pod: Load(rng.randrange(4), rng.choice([None, 300]))} if rng.random() < 0.3 else {}
        answers = []
        for router, skips_rows in zip(routers, (False, True), strict=True):
            query = Query(Target("m", "m", None), prompt, salt, pods=pods, skips_rows=skips_rows)
            ranking = scorer.rank(index, query)
            num_brief += isinstance(ranking, BriefRanking)
            row, claim, _ = router.route(index, query, ranking, loads, now / 4)
            answers.append((row, claim.prompts, ranking.warnings))
        assert answers[0] == answers[1]
        doubts = index.find(row.pod, row.dp_rank).doubts if row.pod in index.by_model["m"].by_pod else None
        assert doubts is None or salt or "cpu" in row.tiers or row.exact == (not doubts)
    assert num_brief > 200
