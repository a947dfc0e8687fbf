"""The child process that tokenizes long texts."""

import json
import select
import time

from kvindex.tokenization import long_texts
from kvindex.tokenization.backend import Job, ModelSpec
from kvindex.tokenization.rendering import render
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.tokenizer import ModelTokenizer
from tests.support.model_folders import bytes_with_bos


def test_a_drop_that_comes_while_the_reply_is_being_written_leaves_it_whole(tmp_path, monkeypatch):
    def drop_late(process, pipe):
        select.select([pipe], [], [])
        for _ in range(10):
            time.sleep(0.02)
            process.send_signal(long_texts._DROP)
        process.stdin.close()  # So that a reply which is cut off ends, and is not waited for.

    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setattr(long_texts, "_await_reply", drop_late)
    tokenizer = ModelTokenizer(bytes_with_bos(tmp_path), spec := ModelSpec("m"), SegmentCache(0))
    job, child = Job(json.dumps({"prompt": "a b " * 50_000}).encode()), long_texts.LongTextProcess(0)
    try:
        assert child.encode(tokenizer, spec, job) == render(tokenizer, job)
    finally:
        child.close()
