"""Profiles: the known ways in which engines turn one request into different token ids.

A profile makes each of a few choices. A set of profiles is an integer with a bit for each, and its lowest
bit is the first guess. Code that depends on a choice asks `Choices`, and only where the answer matters to
the request. `explore` then runs that code once for each answer that is still possible.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import TypeAlias, TypeVar

from kvindex.errors import InvalidTextError

Profiles: TypeAlias = int
"""A set of profiles."""

_T = TypeVar("_T")

_CHOICES = {
    "engine": ("vllm 0.32", "vllm 0.36", "sglang 1.0", "sglang 0.5"),
    "pipeline": ("file", "named class", "type's class"),
    "bos": ("flag", "post-processor"),
    "reasoning": ("handled", "passed on"),
}
"""Each choice's options, with the first guess first. A change here needs a new sidecar protocol."""
_EVERY_PROFILE = [dict(zip(_CHOICES, options, strict=True)) for options in product(*_CHOICES.values())]


def _with(choice: str, option: str) -> Profiles:
    return sum(1 << bit for bit, profile in enumerate(_EVERY_PROFILE) if profile[choice] == option)


ALL = (1 << len(_EVERY_PROFILE)) - 1
VERSIONS = [_with("engine", each) for each in _CHOICES["engine"]]
VLLM_0_32, VLLM_0_36, SGLANG_1_0, SGLANG_0_5 = VERSIONS
VLLM, SGLANG = VLLM_0_32 | VLLM_0_36, SGLANG_1_0 | SGLANG_0_5
FILE_PIPELINE = _with("pipeline", "file")
"""The loader keeps the pipeline of `tokenizer.json`."""
NAMED_CLASS_PIPELINE = _with("pipeline", "named class")
"""It takes the pipeline of the class that the files name. The rest take that of the model's type."""
BOS_BY_FLAG = _with("bos", "flag")
"""`add_bos_token` and `add_eos_token` in the files count, and not only the post-processor."""
REASONING_PARSER = _with("reasoning", "handled")
"""The engine runs with `--reasoning-parser`. That changes the ids only on SGLang."""
REASONING_AS_THINKING = _with("reasoning", "handled") & VLLM_0_36
"""Its transformers is newer than 5.19, and gives reasoning as `thinking` too. Only vLLM 0.36 allows it."""


def engine_of(profiles: Profiles) -> Profiles:
    """Return all the profiles of the first guess's kind of engine."""
    return VLLM if profiles & VLLM else SGLANG


class Choices:
    """One run's answers about the engine. They follow the first guess, and narrow the set as they go."""

    __slots__ = ("profiles",)

    def __init__(self, profiles: Profiles = ALL) -> None:
        self.profiles = profiles
        """Those that would have given every answer so far."""

    def among(self, some: Profiles) -> bool:
        """Tell whether the engine has one of these profiles."""
        answer = bool(self.profiles & -self.profiles & some)
        self.profiles &= some if answer else ~some
        return answer


def explore(profiles: Profiles, job: Callable[[Choices], _T]) -> Iterator[tuple[Profiles, _T]]:
    """Yield each result that the job can have, with the profiles that lead to it. Results may repeat.

    Profiles for which the job raises InvalidTextError are left out. It is raised again if no version of the
    first guess's engine gets through.

    >>> results = explore(ALL, lambda choices: " " if choices.among(SGLANG) else "\\n")
    >>> list(results) == [(VLLM, "\\n"), (SGLANG, " ")]
    True
    """
    engine, refusal, has_passed = engine_of(profiles), None, False
    while profiles:
        choices = Choices(profiles)
        try:
            result = job(choices)
        except InvalidTextError as error:
            refusal = refusal or error
        else:
            has_passed = True
            yield choices.profiles, result
        profiles &= ~choices.profiles
        if refusal and not has_passed and not profiles & engine:
            raise refusal
