"""What a simulation takes for granted about the fleet."""

from typing import Annotated

from pydantic import Field

from kvindex.app.options import Options, option

_Speed = Annotated[float, Field(ge=0.001, le=1e15)]


class Assumptions(Options):
    """The modelled fleet. The defaults are estimates for a dense 70B model on four H100s.

    docs/simulation.md derives them.
    """

    pods: int = option(8, "N", "engines in the fleet", ge=1, le=4096)
    cache_tokens: int = option(450_000, "N", "size of each pod's KV cache", ge=1, le=2**40)
    block_size: int = option(16, "N", "tokens in a block", ge=1, le=65_536)
    prefill_speed: _Speed = option(10_000.0, "N", "prompt tokens that a pod computes a second")
    decode_speed: _Speed = option(50.0, "N", "tokens a second for a lone, short request")
    context_speed: _Speed = option(3e7, "N", "tokens of context that decoding reads a second")
    step_tokens: int = option(8192, "N", "most prompt tokens in one step", ge=1, le=2**22)
    event_delay: float = option(
        0.01, "N", "seconds from a step's end until the index has its events", ge=0, le=1e9
    )
    speed_up: float = option(
        1.0, "N", "how many times faster than in the trace requests arrive", ge=0.001, le=1e9
    )

    @property
    def cache_blocks(self) -> int:
        return self.cache_tokens // self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        """Return how many blocks these tokens take. A part of a block takes a whole one."""
        return -(-num_tokens // self.block_size)
