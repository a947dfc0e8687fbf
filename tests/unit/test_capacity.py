import pytest

from kvindex.app.capacity import memory_limit


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/pod/own", {"pod/own/memory.max": "max", "pod/memory.max": "1000", "memory.max": "2000"}),
        ("3:cpu:/x\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_control_group_limits_the_memory(tmp_path, groups, files):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == 1000


def test_without_control_groups_the_machine_does(tmp_path):
    assert 2**28 < memory_limit(tmp_path) < 2**50
