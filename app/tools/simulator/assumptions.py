"""What a simulation takes for granted about the fleet."""

from typing import Annotated

import msgspec
from msgspec import Meta

_Speed = Annotated[float, Meta(ge=0.001, le=1e15)]


class Assumptions(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are estimates for a dense 70B model on four H100s. docs/simulation.md derives them."""

    pods: Annotated[int, Meta(ge=1, le=4096, description="engines in the fleet")] = 8
    cache_tokens: Annotated[int, Meta(ge=1, le=2**40, description="size of each pod's KV cache")] = 450_000
    block_size: Annotated[int, Meta(ge=1, le=65_536, description="tokens in a block")] = 16
    prefill_speed: Annotated[_Speed, Meta(description="prompt tokens that a pod computes a second")] = (
        10_000.0
    )
    decode_speed: Annotated[_Speed, Meta(description="tokens a second for a lone, short request")] = 50.0
    context_speed: Annotated[_Speed, Meta(description="tokens of context that decoding reads a second")] = 3e7
    step_tokens: Annotated[int, Meta(ge=1, le=2**22, description="most prompt tokens in one step")] = 8192
    event_delay: Annotated[
        float, Meta(ge=0, le=1e9, description="seconds from a step's end until the index has its events")
    ] = 0.01
    speed_up: Annotated[
        float, Meta(ge=0.001, le=1e9, description="how many times faster than in the trace requests arrive")
    ] = 1.0

    @property
    def cache_blocks(self) -> int:
        return self.cache_tokens // self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        """A part of a block takes a whole one."""
        return -(-num_tokens // self.block_size)
