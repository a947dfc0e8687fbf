"""Files that 0.1.0 wrote open as they are, and give the answers that 0.1.0 gave for them."""

import shutil
import uuid

import pytest

from tests.support import released
from tests.support.released import FORMATS


@pytest.fixture
def prefix():
    return f"released-{uuid.uuid4().hex}"


def is_settled(item):
    """0.1.0 doubted every answer for a hybrid model that offloads. Its rule is known now."""
    return item == ["approximate", "hybrid-offload"] or "a hybrid model with offloading has" in str(item)


def assert_same(answered, expected, where="answers"):
    """Replies may have gained fields, but none may have gone or changed."""
    if where.endswith("[hybrid-offload].exact"):
        return
    if where.endswith((".doubts", ".warnings", ".findings")):
        answered, expected = ([x for x in items if not is_settled(x)] for items in (answered, expected))
    if isinstance(expected, dict) and not where.endswith((".blocks", ".tiers")):
        for name, value in expected.items():
            assert name in answered, where
            assert_same(answered[name], value, f"{where}.{name}")
    elif isinstance(expected, list) and all(isinstance(each, dict) for each in expected):
        assert len(answered) == len(expected), (where, answered)
        for i, value in enumerate(expected):
            assert_same(answered[i], value, f"{where}[{value.get('pod', i)}]")
    else:
        assert answered == expected, where


def test_block_keys(valkey, prefix):
    assert released.block_keys(valkey, prefix) == released.released("block-keys")


def test_a_snapshot_is_loaded_and_its_engines_go_on(tmp_path):
    path = shutil.copy(FORMATS / "snapshot", tmp_path)
    assert_same(released.answers_of_snapshot(path), released.released("snapshot"))


def test_redis_data_is_scored_and_then_taken_over(valkey, prefix):
    assert_same(released.answers_of_redis(valkey, prefix), released.released("redis"))


@pytest.mark.parametrize("name", released.released("captures"))
def test_a_capture_is_replayed_and_served(name):
    assert_same(released.answers_of_capture(FORMATS / name), released.released("captures")[name])


def test_a_config_file_takes_effect():
    assert_same(released.answers_of_config(), released.released("config"))
