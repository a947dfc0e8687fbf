"""The fields of a request that change its hit and not its text, and what each engine makes of them."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from kvindex.errors import FieldError
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.learned import Learned
from kvindex.indexer.scoring.types import bypasses_cache
from kvindex.tokenization.backend import Api
from kvindex.tokenization.profiles import SGLANG, SGLANG_0_5, SGLANG_1_0, VLLM, Choices, Profiles
from kvindex.tokenization.truncation import Truncation

NULL = Raw(b"null")
Name = Annotated[str, Meta(max_length=1024)]

_ONE = None, 1, "1"
_OPENAI_KINDS = Api.CHAT, Api.COMPLETIONS
_DROP_THE_SALT: dict[Api, Profiles] = {Api.EMBEDDINGS: SGLANG, Api.MESSAGES: SGLANG_0_5}
_MEDIA_SALTS = "sglang-mm-page-v1:", "sglang-mm-v1:"
"""SGLang makes such salts of a request's media, and so sets a caller's apart."""


class EngineFields(Truncation, gc=False):
    """The fields that decide what an engine reuses of a given prompt."""

    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None
    n: Any = None
    use_beam_search: Any = None
    kv_transfer_params: dict[str, Any] | None = None
    lora_path: Name | list[Name | None] | None = None
    extra_key: str | list[str | None] | None = None
    session_params: Any = None
    vllm_xargs: Any = None
    sampling_params: Any = None
    input_ids: Raw = msgspec.field(default_factory=NULL.copy)

    @property
    def is_plain(self) -> bool:
        """Whether given ids are scored as they stand, on every engine."""
        if self.echo or self.use_beam_search or self.kv_transfer_params or self.n not in _ONE:
            return False
        if self.lora_path or self.extra_key or self.session_params:
            return False
        if (self.vllm_xargs or self.sampling_params) and self.signs:
            return False
        if self.cache_salt and self.cache_salt.startswith(_MEDIA_SALTS):
            return False
        return self.prompt_logprobs is None and self.truncate_prompt_tokens is None

    @property
    def signs(self) -> Learned | None:
        """What the request will do to an engine that its events will not show, if anything."""
        extras = self.vllm_xargs, _field(self.sampling_params, "extra_args")
        is_full = any(_field(each, "kv_cache_report_mode") == "full" for each in extras)
        if not (is_full or self.extra_key):
            return None
        return Learned(full_reports=is_full or None, extra_keys=bool(self.extra_key) or None)

    def engines(self, api: Api) -> Profiles:
        """Return the kind of engine whose own fields the request has, or 0 if that does not tell."""
        has_vllms = self.truncate_prompt_tokens is not None or self.prompt_logprobs is not None
        has_vllms |= self.limit_of(api) is not None or bool(api is Api.CHAT and self.echo)
        has_sglangs = bool(self.lora_path or self.extra_key or self.session_params) or self.input_ids != NULL
        return 0 if has_vllms == has_sglangs else VLLM if has_vllms else SGLANG

    def salt(self, api: Api, choices: Choices) -> str | None:
        is_dropped = self.cache_salt and api in _DROP_THE_SALT and choices.among(_DROP_THE_SALT[api])
        salt = None if is_dropped else self.cache_salt
        if salt and salt.startswith(_MEDIA_SALTS) and choices.among(SGLANG_1_0):
            return f"{_MEDIA_SALTS[0]}user:{salt}"
        return salt

    def doubts(self) -> list[Doubt]:
        doubts = [Doubt(DoubtKind.EXTRA_KEY)] if self.extra_key else []
        if self.session_params:
            doubts.append(Doubt(DoubtKind.ENGINE_SESSION))
        if self.kv_transfer_params and self.kv_transfer_params.get("do_remote_prefill"):
            doubts.append(Doubt(DoubtKind.REMOTE_PREFILL))
        return doubts

    def bypasses_cache(self, api: Api, choices: Choices) -> bool:
        """Tell whether the engine computes the whole prompt, as it must to give its log-probabilities."""
        if api is Api.CHAT:
            on_vllm = self.prompt_logprobs is not None or bool(self.echo)
            return on_vllm and not choices.among(SGLANG)
        if api is not Api.COMPLETIONS:
            return False
        on_vllm = bypasses_cache(self.prompt_logprobs, self.echo, self.logprobs)
        on_sglang = bool(self.echo and self.logprobs)
        return on_sglang if on_vllm == on_sglang or choices.among(SGLANG) else on_vllm

    def forks(self, api: Api) -> bool:
        """Tell whether the engine runs each prompt several times, so that one run can reuse another's."""
        return api in _OPENAI_KINDS and bool(self.n not in _ONE or self.use_beam_search)

    def adapters(self, api: Api, count: int, choices: Choices) -> Sequence[str | None] | None:
        """Return the adapter that SGLang's `lora_path` gives each prompt, if the engine reads that field."""
        paths = self.lora_path
        if not paths or api in (Api.RESPONSES, Api.MESSAGES) or not choices.among(SGLANG):
            return None
        if isinstance(paths, str):
            return [paths] * count
        if len(paths) != count:
            raise FieldError(f"lora_path: has {len(paths)} names for {count} prompts")
        return paths


def _field(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None
