"""What an engine says that it is and serves."""

import re
from typing import Literal, NamedTuple, TypeAlias

from kvindex.tokenization.profiles import (
    ALL,
    REASONING_PARSER,
    SGLANG,
    SGLANG_0_5,
    SGLANG_1_0,
    VLLM,
    VLLM_0_32,
    VLLM_0_36,
    Profiles,
)

EngineKind: TypeAlias = Literal["vllm", "sglang"]

_OLDER_AND_NEWER = {
    "vllm": (((0, 32), VLLM_0_32), ((0, 36), VLLM_0_36)),
    "sglang": (((0, 5), SGLANG_0_5), ((1, 0), SGLANG_1_0)),
}


class Served(NamedTuple):
    """An engine's kind and version, and its model. Each is None or empty if the engine has not said."""

    kind: EngineKind | None = None
    version: str | None = None
    names: tuple[str, ...] = ()
    """The model's, with its own first and then its aliases."""
    adapters: tuple[str, ...] = ()
    source: str | None = None
    """The folder or hub id from which the engine has the model."""
    max_model_len: int | None = None
    has_reasoning_parser: bool | None = None
    has_storage: bool = False
    """Whether it is an SGLang with a storage backend."""

    @property
    def release(self) -> tuple[int, int]:
        """The first two numbers of its version, or zeros."""
        numbers = re.match(r"(\d{1,9})\.(\d{1,9})", self.version or "")
        return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)

    @property
    def profiles_of_kind(self) -> Profiles:
        profiles = ALL if self.kind is None else VLLM if self.kind == "vllm" else SGLANG
        if self.has_reasoning_parser is None:
            return profiles
        return profiles & (REASONING_PARSER if self.has_reasoning_parser else ~REASONING_PARSER)

    @property
    def profiles_of_version(self) -> Profiles:
        """Those of the nearest known version, or of both where it lies between them or says nothing.

        >>> versions = "0.30.1", "0.35.0", "0.40.0rc1", "0.1.dev7+g1a2b3c"
        >>> found = [Served("vllm", each).profiles_of_version for each in versions]
        >>> found == [VLLM_0_32, VLLM, VLLM_0_36, VLLM]
        True
        """
        version = self.release
        if self.kind is None or version <= (0, 1):  # A build from a checkout without tags has such a number.
            return self.profiles_of_kind
        (old, older), (new, newer) = _OLDER_AND_NEWER[self.kind]
        nearest = older if version <= old else newer if version >= new else older | newer
        return nearest & self.profiles_of_kind
