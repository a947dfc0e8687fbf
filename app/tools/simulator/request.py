"""One request of a trace."""

from array import array
from typing import NamedTuple

import numpy as np

from kvindex.indexer.buffers import Tokens


class TraceRequest(NamedTuple):
    arrival: float
    """In seconds from the trace's start."""
    ids: Tokens
    """Each stands for `tokens_per_id` equal tokens, so that a trace of block hashes stays small."""
    prompt_tokens: int
    output_tokens: int
    tokens_per_id: int = 1
    salt: str | None = None
    """Only requests with the same salt share blocks."""

    def tokens(self) -> Tokens:
        """
        >>> TraceRequest(0.0, array("I", [7, 9]), prompt_tokens=5, output_tokens=1, tokens_per_id=3).tokens()
        array('I', [7, 7, 7, 9, 9])
        """
        if self.tokens_per_id == 1:
            return self.ids
        repeated = np.frombuffer(self.ids, np.uint32).repeat(self.tokens_per_id)
        return array("I", repeated[: self.prompt_tokens].tobytes())

    def reusable_tokens(self, held_blocks: int, block_size: int) -> int:
        """Of a prefix that an engine holds. It always computes the prompt's last token."""
        return min(held_blocks, (self.prompt_tokens - 1) // block_size) * block_size
