"""The Jinja environment that chat templates are written for."""

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvindex.tokenization import work

_MOST_REPEATED = 2**24
_MOST_PARTS = 2**22
_MOST_CHARS = 2**29
_MOST_BITS = 2**16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks the assistant's text for training. To us it is only a scope."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _SteppingGenerator(CodeGenerator):
    """A compiler that has each turn of a loop and each call of a macro read the sandbox's `step`."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for repeated in list(node.find_all((nodes.For, nodes.Macro, nodes.Block))):
            step = nodes.ExprStmt(nodes.EnvironmentAttribute("step"), lineno=repeated.lineno)
            repeated.body.insert(0, step.set_environment(self.environment))  # type: ignore[attr-defined]
        super().visit_Template(node, frame)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which a template can be stopped, with a short cut for the commonest attributes."""

    code_generator_class = _SteppingGenerator
    intercepted_binops = frozenset(["*", "**"])
    step = property(work.step)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Multiply or raise to a power, unless the result is huge. Nothing could stop that half way."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            is_huge = bits > _MOST_BITS
        else:
            count, items = (left, right) if isinstance(left, int) else (right, left)
            is_repeat = isinstance(count, int) and isinstance(items, str | list | tuple)
            is_huge = is_repeat and count > 1 and count * len(items) > _MOST_REPEATED
        if is_huge:
            raise TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read an attribute. `message.role` and `loop.first` are most of the work, and need no checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return obj.index0 == 0 if attribute == "first" else getattr(obj, attribute)
        return super().getattr(obj, attribute)


def take_output(parts: Iterator[str]) -> list[str]:
    """Run a template to its end, unless it prints far more than any request can hold."""
    taken = list(islice(parts, _MOST_PARTS))
    if len(taken) == _MOST_PARTS or sum(map(len, taken)) > _MOST_CHARS:
        raise TemplateError("it prints too much")
    return taken


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter escapes HTML and sorts keys, which would change the tokens."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
