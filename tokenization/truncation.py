"""`truncate_prompt_tokens`, which applies to token ids as well as to text."""

from typing import Annotated, Literal

import msgspec


class Truncation(msgspec.Struct, gc=False):
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    def kept(self, num_tokens: int, max_model_len: int | None) -> slice | None:
        """The tokens that the engine keeps. None if that depends on a `max_model_len` we were not told.

        >>> Truncation(3).kept(10, None), Truncation(3, "right").kept(10, None), Truncation(-1).kept(10, 8)
        (slice(7, 10, None), slice(0, 3, None), slice(3, 10, None))
        """
        count = num_tokens if self.truncate_prompt_tokens is None else self.truncate_prompt_tokens
        if count < 0:
            if max_model_len is None:
                return None
            count = max_model_len - 1  # The engine leaves room for one token of output.
        count = min(count, num_tokens)
        return slice(0, count) if self.truncation_side == "right" else slice(num_tokens - count, num_tokens)
