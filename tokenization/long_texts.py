"""Tokenizes very long texts in a child process.

The encoder frees the GIL, but decoding a text's JSON and converting it for the encoder do not. For megabytes,
that would hold up every score for tens of milliseconds. A `ProcessPoolExecutor` would copy each text again in
the parent, and its child would import modules from the working directory.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from kvindex import errors
from kvindex.errors import TokenizationError, UnavailableError
from kvindex.tokenization.backend import Encoded, Job, ModelSpec
from kvindex.tokenization.rendering import render
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.tokenizer import ModelTokenizer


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
            pickle.dump((like.folder, spec, like.fingerprint, job), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result: Encoded | TokenizationError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise UnavailableError(
                f"the process for long texts ended with status {process.returncode}"
            ) from None
        if isinstance(result, TokenizationError):
            raise result
        return result

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        path = [str(Path(errors.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._cache_bytes)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for its parent to handle.
        )


def _serve(cache: SegmentCache) -> None:
    @lru_cache(maxsize=2)
    def load(folder: Path, spec: ModelSpec, fingerprint: str) -> ModelTokenizer:
        tokenizer = ModelTokenizer(folder, spec, cache)
        if tokenizer.fingerprint != fingerprint:
            raise UnavailableError(
                f"the files in {folder} have changed since they were loaded; restart kvindex"
            )
        return tokenizer

    while True:
        *which, job = pickle.load(sys.stdin.buffer)
        try:
            result: Encoded | TokenizationError = render(load(*which), job)
        except TokenizationError as error:
            result = error
        except Exception as error:  # Its text might quote the prompt.
            result = UnavailableError(f"the process for long texts failed with {type(error).__name__}")
        pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(10)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve(SegmentCache(int(sys.argv[1])))
