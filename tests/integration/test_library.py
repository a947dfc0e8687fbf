import subprocess
import sys

import msgspec
import pytest

import kvindex
from tests.support.wire import PROMPT, stored


def test_the_index_scores_what_it_is_fed():
    index = kvindex.Index(model_settings={"m": {"eagle_drop": True}})
    index.apply(b"kv@a@m", 0, msgspec.msgpack.encode([0.0, [stored()]]))
    assert index.score(PROMPT).pods == [kvindex.PodScore("a", 0, 12 / 17, 12, {"gpu": 12}, "live", True)]
    assert [(status.pod, status.blocks) for status in index.pods()] == [("a", {"gpu": 4})]


def test_a_wrong_topic_shows_in_the_warning():
    index = kvindex.Index()
    index.apply("events", 0, msgspec.msgpack.encode([0.0, [stored()]]))
    assert "kv@POD@MODEL: 1" in index.score(PROMPT).warnings[0].message


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: kvindex.Index().score([-1]),
        lambda: kvindex.Index().score("text"),
        lambda: kvindex.Index().score([1], pods="a"),
        lambda: kvindex.Index().score([1], mm_items=[kvindex.MediaItem("x", -1, 1)]),
        lambda: kvindex.Index(tier_weights={"cpu": 2}),
        lambda: kvindex.Index(model_settings={"m": {"eagel_drop": True}}),
    ],
)
def test_bad_input_raises_the_one_error(misuse):
    with pytest.raises(kvindex.KvindexError):
        misuse()


def test_the_library_leaves_a_programs_own_app_alone(tmp_path):
    (tmp_path / "app.py").write_text("MINE = True")
    program = "from kvindex import *; Index(); import app; print(app.MINE)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "True\n"


def test_a_score_keeps_to_its_routing_group():
    index = kvindex.Index()
    for pod, group in (("a", "search"), ("b", "ads"), ("c", None)):
        index.apply(f"kv@{pod}@m", 0, msgspec.msgpack.encode([0.0, [stored()]]), routing_group=group)
    assert [row.pod for row in index.score(PROMPT, routing_group="ads").pods] == ["b"]
    assert [row.pod for row in index.score(PROMPT).pods] == ["a", "b", "c"]


def test_a_client_does_not_load_the_service():
    program = "import kvindex, sys; kvindex.Client('localhost'); kvindex.AsyncClient; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    heavy = {"fastapi", "pydantic", "zmq", "redis", "grpc", "tokenizers", "numpy", "kvindex.app"}
    assert loaded & heavy == set()
