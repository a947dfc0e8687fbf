"""Finds a model's traits by trying its templates, as the engines do when they start."""

import re
from collections.abc import Callable, Mapping

from jinja2 import TemplateError, meta
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.chat.content_format import wants_parts
from kvindex.tokenization.chat.sandbox import SANDBOX

_BARE = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
"""The engines' trial has none of the usual helpers, so a template can fail it for want of one."""
_MARK = "<kvindex-inline-system>"
_READS_REASONING = re.compile(r"""(\.|\[\s*["']|\.get\(\s*["'])reasoning_content\b""")
_SWITCH_DEFAULT = (
    r"\bX\s+is\s+(defined\s+and\s+(X\s+is\s+false|not\s+X)|not\s+defined\s+or\s+X)"
    r"|\bX\s+if\s+X\s+is\s+defined\s+else\s+true|\bX\s*\|\s*default\((true|false)\)"
    r"|(\bX\s+is\s+(not\s+|un)|not\s+X\s+is\s+)defined\s*-?%}\s*{%-?\s*set\s+X\s*=\s*(true|false)"
)
"""The ways to give a variable X its default by which SGLang knows that it is the switch for thinking."""
_FAMILIES_WITH_THINKING_CODE = (
    ("[THINK]", "reasoning_effort"),  # Mistral
    ("no_think", "reasoning_effort"),  # Hunyuan
    ("Reasoning effort is set to ", "preserve_thinking"),  # Qwen, since 3.8
    ("thinking_mode",),  # MiniMax M3
)


def find_traits(sources: Mapping[str, str], own_format: str | None, sample: Callable[[str], str]) -> Traits:
    """Try the templates. `sample` renders a short chat at some reasoning effort, or gives nothing."""
    default = sources.get("default", "")
    for_tools = sources.get("tool_use", default)
    trials = {source: _with_inline_system(source) for source in {default, for_tools}}
    variables, _ = _read(default)
    switch = next((name for name in ("enable_thinking", "thinking") if name in variables), None)
    unthinking = sample("none")
    is_distinct = unthinking and unthinking not in map(sample, ("low", "medium", "high", "xhigh", "max"))
    return Traits(
        is_guess=False,
        vllm_merges_system=None in trials.values(),
        sglang_merges_system=_MARK not in (trials[default] or ""),
        disabled_effort="none" if is_distinct else "low",
        expands_tool_references="tool_reference" in for_tools and _read(for_tools)[1],
        reads_reasoning_content=bool(_READS_REASONING.search(default)),
        reads_response_format="response_format" in variables,
        has_think_tags="<think>" in default,
        thinking_switch=switch,
        sglang_knows_switch=not switch
        or bool(re.search(_SWITCH_DEFAULT.replace("X", switch), default, re.I)),
        sglang_rewrites_thinking=any(
            all(word in default for word in words) for words in _FAMILIES_WITH_THINKING_CODE
        ),
        fills_in_middle=(own_format or "").startswith("DeepseekV4"),
    )


def _with_inline_system(source: str) -> str | None:
    """Render a chat that has a second system message. Return None if the template refuses it."""
    turns = [("system", "t"), ("user", "t"), ("system", _MARK), ("user", "t")]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        return (
            _BARE.from_string(source).render(messages=messages, add_generation_prompt=False)
            if source
            else None
        )
    except Exception:  # A template is a program, and may raise anything.
        return None


def _read(source: str) -> tuple[set[str], bool]:
    """Return the variables that a template reads, and whether it wants contents in parts."""
    try:
        tree = SANDBOX.parse(source)
        return meta.find_undeclared_variables(tree), wants_parts(tree)
    except (TemplateError, RecursionError):
        return set(), False
