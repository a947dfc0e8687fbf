"""What the engines find out about a model once, and then go by when they convert a request."""

import msgspec


class Traits(msgspec.Struct, frozen=True):
    """A model's traits. The defaults are the commonest, for a caller that does not have its template."""

    is_guess: bool = True
    vllm_merges_system: bool = False
    """vLLM moves the system messages of a Messages request to the top."""
    sglang_merges_system: bool = False
    """SGLang does not leave system messages in place, in a Messages or Responses request."""
    disabled_effort: str = "none"
    """The reasoning effort that stands for disabled thinking in vLLM."""
    expands_tool_references: bool = False
    reads_reasoning_content: bool = True
    reads_response_format: bool = False
    has_think_tags: bool = True
    thinking_switch: str | None = "enable_thinking"
    """The template's variable that turns thinking on and off."""
    sglang_knows_switch: bool = True
    """SGLang finds that variable in the template. If not, its reasoning parser names one."""
    sglang_rewrites_thinking: bool = False
    """SGLang has code for this family that maps efforts and thinking to the template's own words."""
    fills_in_middle: bool = False
    """vLLM has code that puts a completion's `suffix` into the prompt."""

    def doubt_about(self, field: str) -> str | None:
        """Return the doubt that is due if a trait has decided what becomes of this field."""
        return f"{field}: its ids depend on the model's files, which were not read" if self.is_guess else None
