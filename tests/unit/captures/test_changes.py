"""The changes that a replay finds in seeded fleets, and those that it must not find."""

import json
import random
from array import array
from dataclasses import replace

import pytest

from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.engine import removed_event, stored_event
from kvindex.indexer.changes.detector import ChangeDetector
from kvindex.indexer.changes.tree import PromptTree
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.settings import IndexSettings
from tests.support.capture_lines import META, message, write
from tests.support.commands import kvindex
from tests.support.incidents import Scene, write_capture
from tests.support.recorded import COMPLETE, capture

SHORT = Scene(seconds=240, rate=2, blocks=600)
STAMPED = replace(SHORT, stamp=130, restart=115)
FLEETS = {
    "plain": {},
    "first block": {"stamp_token": 6, "preamble": 3},
    "first token": {"stamp_token": 0},
    "across blocks": {"stamp_token": 44, "stamp_lead": b"The time is now ", "stamp_seconds": 1},
    "shared preamble": {"preamble": 36, "own_hashes": True},
    "hybrid": {"has_window": True},
    "offloading": {"offloads": True},
    "a store for each block": {"chunk_blocks": 1},
    "one tenant": {"tenants": 1, "one_offs": 0},
    "long conversations": {"follow_ups": 0.9, "one_offs": 0},
    "not yet full": {"blocks": 2000, "swell": 0.4},
}


@pytest.fixture
def changes_of(tmp_path):
    def changes_of(*scenes):
        replay = Replay([write_capture(tmp_path / "fleet.jsonl", *scenes)])
        list(replay.run())
        return replay.detector.changes

    return changes_of


def kinds(changes):
    return [change.kind for change in changes]


@pytest.mark.parametrize("seed", range(20))
def test_a_steady_fleet_has_no_changes(changes_of, seed):
    choose = random.Random(seed).choice
    scene = replace(
        SHORT,
        seed=seed,
        swell=choose([0, 0.5]),
        blocks=choose([300, 1000]),
        follow_ups=choose([0, 0.7]),
        preamble=choose([0, 20]),
    )
    assert changes_of(scene) == []


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_timestamp_is_named_beside_a_restart_and_its_evictions_are_not(changes_of, fleet):
    scene = replace(STAMPED, seed=len(fleet), **FLEETS[fleet])
    restart, churn = changes_of(scene)
    assert (restart.kind, restart.pods) == ("restart", ["m-0"])
    assert restart.t == pytest.approx(115, abs=5)
    assert churn.kind == "prefix_churn"
    assert churn.t == pytest.approx(130, abs=15)
    assert 0 <= churn.at_token - scene.stamp_token - len(scene.stamp_lead) <= 3


@pytest.mark.parametrize("fleet", ["plain", "first block", "across blocks"])
def test_a_timestamp_is_named_in_an_anonymized_capture(tmp_path, fleet):
    scene = replace(STAMPED, **FLEETS[fleet])
    raw, safe = write_capture(tmp_path / "raw.jsonl", scene), tmp_path / "safe.jsonl"
    assert kvindex("record", "--anonymize", "--from", raw, "--out", safe).returncode == 0
    _, churn = json.loads(kvindex("replay", safe, "--json").stdout)["changes"]
    assert churn["t"] == pytest.approx(130, abs=15)
    assert 0 <= churn["at_token"] - scene.stamp_token - len(scene.stamp_lead) <= 3


@pytest.mark.parametrize(
    ("incident", "kind"), [("reset", "reset"), ("flood", "eviction"), ("growth", "eviction")]
)
@pytest.mark.parametrize("seed", range(2))
def test_other_incidents_are_named_beside_a_restart(changes_of, incident, kind, seed):
    restart, change = changes_of(replace(SHORT, seed=seed, rate=4, restart=100, **{incident: 140}))
    assert (restart.kind, change.kind) == ("restart", kind)
    assert change.t == pytest.approx(140, abs=15)


@pytest.mark.parametrize("event", ["edit", "departure"])
def test_a_new_system_prompt_that_is_shared_as_before_is_no_change(changes_of, event):
    assert changes_of(replace(SHORT, **{event: 130})) == []


def test_a_timestamp_that_was_always_there_is_no_change(changes_of):
    assert changes_of(replace(SHORT, stamp=0)) == []


def test_each_model_has_its_own_changes(changes_of):
    changes = changes_of(replace(SHORT, stamp=150), replace(SHORT, model="other", flood=120))
    assert [(each.model, each.kind) for each in changes] == [("other", "eviction"), ("m", "prefix_churn")]


def test_churn_ends_when_the_timestamp_is_taken_out(changes_of):
    (churn,) = changes_of(replace(SHORT, seconds=300, stamp=100, unstamp=180))
    assert 180 < churn.ended < 260


def test_a_recording_that_missed_the_prompts_start_has_the_churn_but_no_token(changes_of):
    (churn,) = changes_of(replace(SHORT, blocks=4000, recorded_from=60, stamp=160))
    assert (churn.kind, churn.at_token) == ("prefix_churn", None)
    assert churn.t == pytest.approx(160, abs=15)
    assert bytes(churn.around[1])[:3].isdigit()


@pytest.mark.parametrize("name", COMPLETE)
def test_real_engines_raise_no_false_alarm(name):
    replay = Replay([capture(name)])
    list(replay.run(compare=False))
    pods = replay.summaries()
    assert kinds(replay.detector.changes).count("restart") == sum(pod.restarts for pod in pods)
    assert kinds(replay.detector.changes).count("reset") <= sum(pod.clears for pod in pods)
    assert not replay.detector.shifts


def test_the_tree_forgets_old_runs_but_not_a_busy_forks_prefix():
    tree, rng = PromptTree(), random.Random(1)
    tree.capacity = 20_000
    system = array("I", range(64))
    tree.add(0, array("Q", [1, 2, 3, 4]), system, 16, 0)
    tails = [array("Q", [rng.getrandbits(64) for _ in range(8)]) for _ in range(2000)]
    for second, keys in enumerate(tails):
        tree.add(4, keys, array("I", [second] * 128), 16, second)
    assert tree.forks[4].prefix() == system
    assert sum(tree.find(keys[0]) is not None for keys in tails) < 150


def test_a_flood_is_named_even_if_the_caches_fill_only_later(changes_of):
    (change,) = changes_of(replace(SHORT, seconds=300, blocks=7000, flood=120))
    assert change.kind == "eviction"
    assert change.t == pytest.approx(120, abs=15)


@pytest.mark.parametrize("seed", range(4))
def test_events_that_make_no_sense_still_give_a_timeline_that_adds_up(tmp_path, core, seed):
    rng, records, t = random.Random(seed), [], 0
    for seq in range(3000):
        t += rng.choice([0, 0.1, 0.5, -0.2]) + 500 * (rng.random() < 0.002)
        hashes = [rng.randrange(rng.choice([6, 3000])) for _ in range(rng.choice([0, 1, 1, 3, 9]))]
        size, parent = rng.choice([16, 16, 16, 0, 1, 48]), rng.choice([None, *range(t > 300, 6)])
        tokens = rng.choices(range(3), k=max(0, size * len(hashes) + rng.choice([0, 0, 0, 1, -1])))
        event = removed_event(hashes) if rng.random() < 0.3 else stored_event(hashes, parent, tokens, size)
        records.append(message(t, seq, event))
    replay = Replay([write(tmp_path / "c", META, *records)])
    list(replay.run())
    (pod,) = replay.summaries()
    assert sum(period.stored_blocks for period in replay.activity.periods()) == pod.stored_blocks > 0


@pytest.mark.parametrize(
    ("seed", "fleet"),
    [
        (122, {"rate": 5, "pods": 1, "blocks": 3000, "restart": 138, "flood": 174}),
        (115, {"rate": 1.5, "pods": 4, "blocks": 500, "preamble": 20, "restart": 208, "flood": 258}),
    ],
)
def test_a_flood_that_starts_unevenly_or_as_a_conversation_ends_is_pressure(changes_of, seed, fleet):
    scene = Scene(seed=seed, tenants=3, one_offs=0.3, chunk_blocks=128, **fleet)
    assert kinds(changes_of(scene)) == ["restart", "eviction"]


@pytest.mark.parametrize("seed", range(3))
def test_pods_that_come_back_with_smaller_caches_are_one_change(changes_of, seed):
    changes = changes_of(replace(SHORT, seed=seed, seconds=400, blocks=800, shrink=200))
    (change,) = [each for each in changes if each.kind != "restart"]
    assert (change.kind, change.ended) == ("eviction", None)
    assert change.room == pytest.approx(0.25, abs=0.03)
    assert 200 < change.t < 260


@pytest.mark.parametrize("seed", range(6))
def test_more_tenants_are_named_in_light_traffic(changes_of, seed):
    (change,) = changes_of(Scene(seed=seed, seconds=900, rate=0.6, blocks=600, follow_ups=0.7, growth=500))
    assert change.kind == "eviction"
    assert change.t == pytest.approx(500, abs=60)


def test_a_large_fleets_period_ends_in_short_steps_while_pods_come_and_go():
    index = LocalIndex(IndexSettings())
    for number in range(4000):
        index.open_stream(Origin(f"pod-{number}", "m"), 0)
    detector, num_steps = ChangeDetector(index), 0
    detector.advance(0)
    for num_steps, _ in enumerate(detector.steps_to(5), 1):
        index.forget(f"pod-{4000 - num_steps}", 0)
        index.open_stream(Origin(f"new-{num_steps}", "other"), 0)
    assert num_steps >= 30
    assert detector.changes == []


@pytest.mark.parametrize("seed", range(2))
def test_a_tenant_that_leaves_during_a_flood_is_no_churn(changes_of, seed):
    scene = Scene(seed=seed, seconds=500, rate=1, tenants=3, flood=200, departure=300, chunk_blocks=128)
    assert kinds(changes_of(scene)) == ["eviction"]
