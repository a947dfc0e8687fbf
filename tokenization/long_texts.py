"""Tokenizes very long texts in a child process.

The encoder frees the GIL, but decoding a text's JSON and converting it for the encoder do not. For megabytes,
that would hold up every score for tens of milliseconds. A `ProcessPoolExecutor` would copy each text again in
the parent, and its child would import modules from the working directory.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from kvindex import errors
from kvindex.errors import TokenizationError, UnavailableError
from kvindex.tokenization import work
from kvindex.tokenization.backend import Encoded, Job, ModelSpec
from kvindex.tokenization.rendering import render
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.tokenizer import ModelTokenizer

_DROP = signal.SIGURG
"""Tells the child to drop its job. One that is still starting ignores this signal."""
_LOOK_MILLISECONDS = 20
_DROP_SECONDS = 2.0
"""A child that has not dropped its job after this long is killed."""


class LongTextProcess:
    """The child, for one thread at a time. It starts with its first job, and ends when its pipe closes."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._process: subprocess.Popen[bytes] | None = None

    def encode(self, like: ModelTokenizer, spec: ModelSpec, job: Job) -> Encoded:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        process = self._process
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(([like.folder, spec, like.fingerprint], job), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            _await_reply(process, process.stdout.fileno())
            result: Encoded | TokenizationError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise UnavailableError(
                f"the process for long texts ended with status {process.returncode}"
            ) from None
        if isinstance(result, TokenizationError):
            raise type(result)(result)  # Raising `result` would tie it and the job into a cycle.
        return result

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with suppress(OSError):
                    pipe.close()

    def _start(self) -> subprocess.Popen[bytes]:
        path = [str(Path(errors.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._cache_bytes)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for its parent to handle.
        )


def _await_reply(process: subprocess.Popen[bytes], pipe: int) -> None:
    """Wait until the child answers or ends. If this thread's work is dropped, so is the child's."""
    replies, deadline = select.poll(), None
    replies.register(pipe, select.POLLIN)
    while not replies.poll(_LOOK_MILLISECONDS):
        if work.is_dropped():
            deadline = deadline or time.monotonic() + _DROP_SECONDS
            process.send_signal(_DROP if time.monotonic() < deadline else signal.SIGKILL)


def _serve(cache: SegmentCache) -> None:
    @lru_cache(maxsize=2)
    def load(folder: Path, spec: ModelSpec, fingerprint: str) -> ModelTokenizer:
        tokenizer = ModelTokenizer(folder, spec, cache)
        if tokenizer.fingerprint != fingerprint:
            raise UnavailableError(
                f"the files in {folder} have changed since they were loaded; restart kvindex"
            )
        return tokenizer

    def answer(which: list[Any], job: Job) -> Encoded | TokenizationError:
        try:
            return work.Work(partial(render, load(*which), job), work.template_seconds(len(job.body))).run()
        except TokenizationError as error:
            return type(error)(error)
        except Exception as error:  # Its text might quote the prompt.
            return UnavailableError(f"the process for long texts failed with {type(error).__name__}")

    signal.signal(_DROP, lambda *_: work.drop_current())
    # Under PYTHONUNBUFFERED, `sys.stdout.buffer` would lose the rest of a write that the signal interrupts.
    with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as replies:
        while True:
            pickle.dump(answer(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


if __name__ == "__main__":
    os.nice(10)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve(SegmentCache(int(sys.argv[1])))
