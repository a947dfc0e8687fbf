"""What a simulation takes for granted about the fleet."""

from typing import Annotated

from pydantic import Field

from kvindex.app.options import Options, option
from kvindex.errors import SettingError

_Speed = Annotated[float, Field(ge=0.001, le=1e15)]


class Assumptions(Options):
    """The modelled fleet. The defaults are estimates for a dense 70B model on four H100s.

    docs/simulation.md derives them.
    """

    pods: int = option(8, "N", "engines in the fleet", ge=1, le=4096)
    cache_tokens: int = option(450_000, "N", "size of each pod's KV cache on its GPUs", ge=1, le=2**40)
    cpu_cache_tokens: int = option(0, "N", "size of each pod's CPU tier", ge=0, le=2**40)
    shared_cache_tokens: int = option(0, "N", "size of a tier that all pods share", ge=0, le=2**40)
    block_size: int = option(16, "N", "tokens in a block", ge=1, le=65_536)
    prefill_speed: _Speed = option(10_000.0, "N", "prompt tokens that a pod computes a second")
    decode_speed: _Speed = option(50.0, "N", "tokens a second for a lone, short request")
    context_speed: _Speed = option(3e7, "N", "tokens of context that decoding reads a second")
    cpu_load_speed: _Speed = option(300_000.0, "N", "tokens that a pod loads from its CPU tier a second")
    shared_load_speed: _Speed = option(30_000.0, "N", "tokens that a pod loads from the shared tier a second")
    token_bytes: int | None = option(
        None, "N", "bytes of cache for a token, for sizes in GiB; else by the model's config", ge=1, le=2**40
    )
    step_tokens: int = option(8192, "N", "most prompt tokens in one step", ge=1, le=2**22)
    event_delay: float = option(
        0.01, "N", "seconds from a step's end until the index has its events", ge=0, le=1e9
    )
    speed_up: float = option(
        1.0, "N", "how many times faster than in the trace requests arrive", ge=0.001, le=1e9
    )
    routers: int = option(1, "N", "routers, which do not see each other's requests", ge=1, le=64)
    late_pods: int = option(0, "N", "how many of the pods join late, empty", ge=0, le=4095)
    join_seconds: float = option(60.0, "S", "when the late pods join", ge=0, le=1e9)
    restart_seconds: float | None = option(None, "S", "when the first pod leaves to restart", ge=0, le=1e9)
    away_seconds: float = option(30.0, "S", "how long its restart takes", ge=0, le=1e9)

    def check(self) -> None:
        """Raise SettingError if there would be a time with no pod."""
        if self.late_pods >= self.pods:
            raise SettingError(f"--late-pods must be fewer than --pods, which is {self.pods}")
        if self.restart_seconds is not None and not self.pods_up(self.restart_seconds):
            raise SettingError("--restart-seconds needs a second pod, to take the requests meanwhile")

    def pods_up(self, now: float) -> list[int]:
        """Return the pods that take requests at that time."""
        left = self.restart_seconds
        is_away = left is not None and left <= now < left + self.away_seconds
        return list(range(is_away, self.pods - (self.late_pods if now < self.join_seconds else 0)))

    @property
    def cache_blocks(self) -> int:
        return self.cache_tokens // self.block_size

    @property
    def cpu_blocks(self) -> int:
        return self.cpu_cache_tokens // self.block_size

    @property
    def shared_blocks(self) -> int:
        return self.shared_cache_tokens // self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        """Return how many blocks these tokens take. A part of a block takes a whole one."""
        return -(-num_tokens // self.block_size)
