"""The fields of a request that shorten its prompt, and vLLM's way of applying them. SGLang ignores them."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from kvindex.errors import FieldError
from kvindex.tokenization.backend import Api, Ids
from kvindex.tokenization.profiles import VLLM_0_32, Choices

AS_MANY_AS_FIT = -1


class Frame(NamedTuple):
    """How many special tokens the tokenizer has put before a text, and how many after it."""

    before: int = 0
    after: int = 0


class Truncation(msgspec.Struct, gc=False):
    """The fields of a request that shorten its prompt, whether that is text or token ids."""

    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=AS_MANY_AS_FIT)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncation: Any = "disabled"
    max_tokens: Any = msgspec.UNSET
    max_completion_tokens: Any = None
    max_output_tokens: Any = None

    def limit_of(self, api: Api) -> int | None:
        """Return the number of tokens that the request asks to keep, if its kind can ask and it does."""
        if api is Api.RESPONSES:
            return None if self.truncation == "disabled" else AS_MANY_AS_FIT
        return None if api is Api.MESSAGES else self.truncate_prompt_tokens

    def cut(self, ids: Ids, api: Api, frame: Frame, max_model_len: int | None, choices: Choices) -> Ids:
        """Return the ids that the engine keeps. They are all kept if that depends on an unknown length.

        >>> from array import array
        >>> Truncation(4).cut(array("I", range(9)), Api.COMPLETIONS, Frame(1, 0), None, Choices())
        array('I', [0, 6, 7, 8])
        """
        count = self.limit_of(api)
        if count == AS_MANY_AS_FIT:
            if not max_model_len or len(ids) < max_model_len:
                return ids
            count = max_model_len - self._saves_room_for_output(api, choices)
        elif count and max_model_len and count > max_model_len:
            raise FieldError(f"truncate_prompt_tokens: more than the model's length of {max_model_len}")
        if count is None or count >= len(ids):
            return ids
        side = None if api is Api.RESPONSES else self.truncation_side
        # The tokenizer spares its own special tokens. With a side named, vLLM 0.32 cuts without its help.
        if sum(frame) > count or (side and any(frame) and choices.among(VLLM_0_32)):
            frame = Frame()
        from_left = side == "left" if side else api is not Api.EMBEDDINGS
        head = frame.before if from_left else count - frame.after
        return ids[:head] + ids[len(ids) - count + head :]

    def _saves_room_for_output(self, api: Api, choices: Choices) -> bool:
        """Tell whether a prompt that fills the context gives up one more token."""
        if api is Api.EMBEDDINGS:
            return False
        most = self.max_output_tokens if api is Api.RESPONSES else self.max_tokens
        if api is Api.CHAT and self.max_completion_tokens is not None:
            most = self.max_completion_tokens
        if most is None or (most is msgspec.UNSET and api is Api.CHAT):
            return not choices.among(VLLM_0_32)
        return bool(most != 0)
