"""The fields of a request that shorten its prompt."""

from typing import Annotated, Literal

import msgspec

from kvindex.tokenization.backend import Ids


class Truncation(msgspec.Struct, gc=False):
    """The fields of a request that shorten its prompt, whether that is text or token ids."""

    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    def most_tokens(self, max_model_len: int | None) -> int | None:
        """Return the limit. It is None if there is none, or if it is a model length that we were not told."""
        if self.truncate_prompt_tokens == -1:
            return max_model_len and max_model_len - 1  # The engine leaves room for one token of output.
        return self.truncate_prompt_tokens

    def cut(self, ids: Ids, count: int, before: int = 0) -> Ids:
        """Keep `count` of more ids. With no side named, the tokenizer does it, and spares its BOS.

        >>> from array import array
        >>> Truncation().cut(array("I", range(9)), 4, before=1)
        array('I', [0, 6, 7, 8])
        """
        if self.truncation_side == "right":
            return ids[:count]
        if self.truncation_side or before > count:
            before = 0
        return ids[:before] + ids[len(ids) - count + before :]
