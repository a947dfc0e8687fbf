"""The calls of the tokenizers library. `test_packaging.py` also runs these on its older line."""

import json
import sys
import threading

import pytest

from kvindex.tokenization.library import make_ready, parse


@pytest.fixture(scope="module")
def source(smol_folder):
    return (smol_folder / "tokenizer.json").read_text()


def test_other_threads_run_while_a_text_is_encoded(source):
    ready, text, order = make_ready(parse(source)), "a few words " * 5000, []

    def encode_until_interrupted():
        for _ in range(200):
            if not order:
                ready.encode(text, add_special_tokens=False)
        order.append("encoder")

    encoder, interval = threading.Thread(target=encode_until_interrupted), sys.getswitchinterval()
    ready.encode(text, add_special_tokens=False)  # A first call may import modules, which lets others run.
    sys.setswitchinterval(1000)  # Now a thread keeps the GIL until it gives it up.
    try:
        encoder.start()
        order.append("other")
        encoder.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["other", "encoder"]


def test_the_files_padding_and_truncation_are_ignored(source):
    padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x"}
    changes = {
        "padding": padding | {"strategy": {"Fixed": 50}},
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    }
    ready = make_ready(parse(json.dumps(json.loads(source) | changes)))
    assert len(ready.encode(" fox" * 5, add_special_tokens=False)) == 5


def test_a_broken_file_is_a_value_error():
    with pytest.raises(ValueError, match="line 1"):
        parse("{")
